"""State that only a few ports need, such as those whose error counter has moved."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.util.arrays import Bools, Indices, anywhere


class PortLog(PortArrays):
    """Columns with any number of rows for each port, in the order in which they were added."""

    port = column(np.intp, 0)

    def append(self, port: Indices, **columns: NDArray[Any]) -> None:
        first = self.size
        self.fit(first + len(port))
        for name, values in (columns | {"port": port}).items():
            getattr(self, name)[first:] = values

    def drop(self, rows: Bools) -> None:
        if anywhere(rows):
            for name in self._initial:
                setattr(self, name, getattr(self, name)[~rows])
            self.size = len(self.port)

    def forget(self, ports: Indices) -> None:
        if ports.size and self.size:
            self.drop(np.isin(self.port, ports))


class PortRows(PortLog):
    """Columns with at most one row for each port, in the order of the ports."""

    def rows_for(self, ports: Indices) -> Indices:
        """Return the rows of these distinct ports, adding those that are missing."""
        rows, found = self._find(ports)
        if not anywhere(~found):
            return rows
        self.append(ports[~found])
        order = self.port.argsort(kind="stable")
        for name in self._initial:
            setattr(self, name, getattr(self, name)[order])
        return self.port.searchsorted(ports)

    def of(self, values: NDArray[Any], ports: Indices) -> NDArray[Any]:
        """Return a column's value for each port, or 0 where the port has no row."""
        rows, found = self._find(ports)
        result = np.zeros(len(ports), values.dtype)
        result[found] = values[rows[found]]
        return result

    def _find(self, ports: Indices) -> tuple[Indices, Bools]:
        rows = self.port.searchsorted(ports)
        if not self.size:
            return rows, np.zeros(len(ports), np.bool_)
        return rows, self.port.take(rows, mode="clip") == ports
