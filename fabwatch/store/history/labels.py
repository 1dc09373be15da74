"""Ports' identities and names, in the order in which files hold them."""

import operator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fabwatch.model.topology import Port
from fabwatch.store.history.rows import Rows
from fabwatch.util.arrays import Indices
from fabwatch.util.arrow import texts, to_numpy

_BLOCK = 8192


@dataclass(frozen=True, slots=True)
class Labels:
    ports: tuple[Port, ...] = ()
    sorted: Rows = field(default_factory=lambda: Rows(texts(()), texts(()), {}))
    order: Indices = field(default_factory=lambda: np.zeros(0, np.intp))  # Each one's port index.

    def updated(self, ports: tuple[Port, ...]) -> "Labels":
        """Only new and renamed ports are spelt out again, which takes a second for a fabric."""
        if ports is self.ports:
            return self
        same = np.zeros(len(ports), np.bool_)
        same[: len(self.ports)] = np.fromiter(map(operator.eq, ports, self.ports), np.bool_)
        if same.all():
            return Labels(ports, self.sorted, self.order)
        kept, changed = np.flatnonzero(same[self.order]), np.flatnonzero(~same)
        old = self.sorted.labelled(kept, {})
        identities, names = [old.identities], [old.names]
        for first in range(0, len(changed), _BLOCK):
            block = [ports[index] for index in changed[first : first + _BLOCK].tolist()]
            identities.append(texts(port.identity for port in block))
            names.append(texts(map(str, block)))
        every = Rows(pa.concat_arrays(identities), pa.concat_arrays(names), {})
        order = to_numpy(pc.sort_indices(every.identities), np.intp)
        indices = np.concatenate([self.order[kept], changed])
        return Labels(ports, every.labelled(order, {}), indices[order])
