"""State that only a few ports need, such as those whose error counter has moved."""

from dataclasses import fields
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Bools, Indices, anywhere, is_in, which

_Record = TypeVar("_Record", bound=Any)


class PortLog(PortArrays):
    """Columns with any number of rows for each port, in the order in which they were added."""

    port = column(np.intp, 0)

    def append(self, port: Indices, **columns: NDArray[Any]) -> None:
        columns["port"] = port
        for name, initial in self._initial.items():
            added = columns[name] if name in columns else initial.repeat(len(port))
            setattr(self, name, np.concatenate((getattr(self, name), added), dtype=initial.dtype))
        self.size += len(port)

    def drop(self, rows: Bools) -> None:
        if anywhere(rows):
            kept = which(~rows)
            for name in self._initial:
                setattr(self, name, getattr(self, name)[kept])
            self.size = len(kept)

    def forget(self, ports: Indices) -> None:
        if ports.size and self.size:
            self.drop(is_in(self.port, np.sort(ports)))


class PortRows(PortLog):
    """Columns with at most one row for each port, in the order of the ports."""

    def rows_for(self, ports: Indices) -> Indices:
        """Return the rows of these ports, adding those that are missing."""
        rows, found = self.find(ports)
        if not (new := ports[~found]).size:
            return rows
        every = np.concatenate((self.port, list(set(new.tolist()))))
        order = every.argsort(kind="stable")
        for name, initial in self._initial.items():  # All new rows are copies of the one added.
            setattr(
                self, name, np.concatenate((getattr(self, name), initial)).take(order, mode="clip")
            )
        self.port, self.size = every[order], len(every)
        return self.port.searchsorted(ports)

    def of(self, values: NDArray[Any], ports: Indices) -> NDArray[Any]:
        """Return a column's value for each port, or 0 where the port has no row."""
        rows, found = self.find(ports)
        result = np.zeros(len(ports), values.dtype)
        result[found] = values[rows[found]]
        return result

    def find(self, ports: Indices) -> tuple[Indices, Bools]:
        """Return a row for each port, and whether it is that port's."""
        rows = self.port.searchsorted(ports)
        if not self.size:
            return rows, np.zeros(len(ports), np.bool_)
        return rows, self.port.take(rows, mode="clip") == ports


def sync_records(codec: StateCodec, kind: type[_Record], records: list[_Record]) -> list[_Record]:
    """Sync dataclasses of numbers as an array for each field, as a `PortLog` is stored."""
    size = codec.value("size", int, len(records))
    records = [kind()] * size if codec.loading else records
    columns = [
        codec.array(x.name, np.array([getattr(each, x.name) for each in records], x.type))
        for x in fields(kind)
    ]
    return list(map(kind, *(x.tolist() for x in columns))) if codec.loading else records
