"""Learns from what the sources report which ports are Ethernet, and which are coherent."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.ingest.port_index import Selection, ports_at
from fabwatch.model.batch import MISSING, Batch
from fabwatch.model.catalogue import COHERENT_PART, ETHERNET_NAME
from fabwatch.model.topology import Medium, Module
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Bools, anywhere, which
from fabwatch.util.identity import IdentityWatcher

# Not ECN marks or CNPs, which an adapter also lists for its InfiniBand ports.
_PAUSES = ("rx_pause_frames", "tx_pause_frames", "tx_pause_seconds")


class LinkTypes(PortArrays):
    _ethernet = column(np.bool_, False)
    _coherent = column(np.bool_, False)

    def __init__(self) -> None:
        super().__init__()
        self._cabling = IdentityWatcher()
        self._named: Bools = np.zeros(0, np.bool_)
        self._details: dict[str, object] = {}  # By source: those that were last looked at.
        self._marked: Wiring | None = None
        self._learnt: tuple[bytes, bytes] | None = None  # The columns when it was marked.

    def mark(self, wiring: Wiring, batches: Sequence[tuple[Batch, Selection]]) -> Wiring:
        """Return the wiring with its ports' types: the same object, until something changes."""
        self.fit(len(wiring))
        for batch, rows in batches:
            self._learn(batch, rows)
        if self._cabling.changed(wiring) or self._marked is None:
            names = [port.port for port in wiring.ports]
            known = {name: bool(ETHERNET_NAME.match(name)) for name in set(names)}
            self._named = np.fromiter(map(known.get, names), np.bool_, len(names))
            self._marked, self._learnt = wiring, None
        if self._learnt == (learnt := (self._ethernet.tobytes(), self._coherent.tobytes())):
            return self._marked
        self._learnt = learnt
        for name, now in (
            ("ethernet_ports", which(self._ethernet | self._named)),
            ("coherent_ports", which(self._coherent)),
        ):
            if not np.array_equal(now, getattr(self._marked, name)):
                self._marked = replace(self._marked, **{name: now})  # type: ignore[arg-type]
        return self._marked

    def forget_modules(self, ports: list[int]) -> None:
        """A new module may be of another kind."""
        if ports:
            self._coherent[ports], self._details = False, {}

    def _learn(self, batch: Batch, rows: Selection) -> None:
        for name in batch.counters.keys() & _PAUSES:
            self._ethernet[rows] |= batch.counters[name].raw != MISSING
        if (stated := batch.gauges.get("ethernet")) is not None:
            self._ethernet[rows] = (self._ethernet[rows] | (stated == 1)) & (stated != 0)
        if (osnr := batch.gauges.get("osnr_db")) is not None and anywhere(osnr > 0):
            self._coherent[rows] |= osnr > 0
        if batch.details and batch.details is not self._details.get(batch.source.name):
            self._details[batch.source.name] = batch.details
            found = [row for row, x in batch.details.items() if _is_coherent(x.module)]
            self._coherent[ports_at(rows, np.array(found, np.intp))] = True


def _is_coherent(module: Module | None) -> bool:
    if module and not module.medium:
        return bool(COHERENT_PART.search(module.part or ""))
    return bool(module and module.medium is Medium.COHERENT)
