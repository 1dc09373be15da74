"""Keeps the addresses that sources have given, and publishes them as an `AddressBook`."""

from collections.abc import Sequence

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.ingest.port_index import PortIndex, Selection
from fabwatch.model.address_table import NO_ADDRESSES, AddressTable, AddressType
from fabwatch.model.addresses import PLAN, AddressBook
from fabwatch.model.batch import Batch
from fabwatch.model.snapshot import Inputs
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import HostsTable, Topology
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Indices
from fabwatch.util.identity import IdentityWatcher

_NO_HOSTS = HostsTable()


def book_from_files(plan: Topology | None, hosts: HostsTable | None = None) -> AddressBook:
    """Build an address book, and the wiring that it refers to, without an engine."""
    index = PortIndex()
    index.learn_plan(plan)
    return KnownAddresses(index).update(index.wiring(), (), Inputs(plan, hosts=hosts))


class KnownAddresses(Part):
    def __init__(self, index: PortIndex) -> None:
        self._index = index
        self._tables: dict[str, AddressTable] = {}  # Books share it, so a change makes a copy.
        self._given: dict[str, tuple[AddressTable, object]] = {}
        self._plan, self._contents = IdentityWatcher(), IdentityWatcher()
        self._book = AddressBook(index.wiring())

    def sync_state(self, codec: StateCodec) -> None:
        tables = {}
        for source in codec.value("sources", list[str], [x for x in self._tables if x != PLAN]):
            columns = self._tables.get(source, NO_ADDRESSES).columns.items()
            tables[source] = AddressTable(*(codec.array(f"{source}/{x}", y) for x, y in columns))
        if codec.loading:
            self._tables = tables

    def erase(self, ports: Indices) -> None:
        kept = {source: x[~np.isin(x.port, ports)] for source, x in self._tables.items()}
        self._tables = {source: table for source, table in kept.items() if table}

    def update(
        self, wiring: Wiring, batches: Sequence[tuple[Batch, Selection]], inputs: Inputs
    ) -> AddressBook:
        """Take in new addresses. Return the same book for as long as nothing changes."""
        for batch, rows in batches:
            source, scan = batch.source.name, batch.topology
            if batch.addresses:
                if self._is_new(source, batch.addresses, rows):
                    self._learn(source, batch.addresses.renumbered(np.arange(len(wiring))[rows]))
            elif scan and scan.addresses and self._is_new(source, scan.addresses, scan.addressed):
                self._learn(source, self._indexed(scan))
        plan = inputs.plan if inputs.plan and inputs.plan.addresses else None
        if self._plan.changed(plan, plan and wiring):  # Its names may match other ports now.
            live = {source: x for source, x in self._tables.items() if source != PLAN}
            self._tables = live | {PLAN: self._indexed(plan)} if plan else live
        hosts = _NO_HOSTS if inputs.hosts is None else inputs.hosts
        if self._contents.changed(wiring, self._tables, hosts):
            self._book = AddressBook(wiring, self._tables, hosts)
        return self._book

    def _is_new(self, source: str, table: AddressTable, ports: object) -> bool:
        old, old_ports = self._given.get(source, (None, None))
        self._given[source] = table, ports
        return ports is not old_ports or table != old

    def _indexed(self, topology: Topology) -> AddressTable:
        found = (-1 if x is None else x for x in map(self._index.get, topology.addressed))
        return topology.addresses.renumbered(np.fromiter(found, np.intp))

    def _learn(self, source: str, new: AddressTable) -> None:
        """Keep what a source has ceased to give: a device that fails takes its addresses along."""
        old = self._tables.get(source, NO_ADDRESSES)
        kept = old[~np.isin(_keys(old), _keys(new))]
        for type in (AddressType.LID, AddressType.IP) if kept else ():  # These get reassigned.
            kept = kept[(kept.type != type) | ~np.isin(kept.value, new.value[new.type == type])]
        if (table := AddressTable.join([new, kept]) if kept else new) != old:
            self._tables = self._tables | {source: table}


def _keys(table: AddressTable) -> Indices:
    return table.port.astype(np.intp) << 8 | table.type
