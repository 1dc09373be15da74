"""Turns the switches' latest values into one batch, with their cabling."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fabwatch.collectors.gnmi.settings import SwitchSettings
from fabwatch.formats.gnmi.leaves import Leaf, best_text
from fabwatch.formats.gnmi.ports import by_port, cabling, far_end, is_counter, parse_port
from fabwatch.formats.targets import Target, host_of
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.topology import Medium, Port, Topology
from fabwatch.util.hostnames import matches_any, short_host
from fabwatch.util.units import MINUTE

# Management ports, and interfaces with no cable on a switch that does not give their type.
_NOT_FABRIC = re.compile(
    r"management|mgmt|(re\d:)|eth0$|(em|fxp|me)\d|lo(opback)?\d*$|vlan|vxlan|irb|null|tunnel"
    r"|port-?channel|bundle|bond|(ae|lag)\d|.*\.\d+$",
    re.IGNORECASE,
)
_CABLED_TYPES = re.compile(r"ethernet|infiniband|other|^$", re.IGNORECASE)
_SAME_ROUND = 1.5  # Intervals.
_FORGET_AFTER = 10 * MINUTE


class SwitchUpdates(NamedTuple):
    leaves: list[Leaf]
    last: float  # When its latest message came.


class Fabric:
    def __init__(self, source: SourceInfo, settings: SwitchSettings, interval: float) -> None:
        self._source, self._settings, self._interval = source, settings, interval
        self._stated: dict[Target, str] = {}
        self.names: dict[Target, str] = {}  # Replaced whole, since another thread reads it.
        self._ends: dict[Port, Port] = {}
        self._confirmed_at: dict[Port, float] = {}
        self._media: dict[Port, Medium] = {}
        self._topology = Topology((), ())

    def batch(self, switches: Mapping[Target, SwitchUpdates]) -> Batch:
        for target, updates in switches.items():
            stated = short_host(best_text(updates.leaves, "hostname"))
            self._stated[target] = stated or self._stated.get(target) or host_of(str(target))
        uses = Counter(self._stated.values())
        # Switches that share a name, such as the factory's, are named by their addresses.
        names = {x: name if uses[name] == 1 else str(x) for x, name in self._stated.items()}
        self.names = names
        rows, times = [], []
        reported: dict[Port, Port] = {}
        for target, updates in switches.items():
            for name, leaves in sorted(by_port(updates.leaves).items()):
                if self._is_watched(port := Port(names[target], name), leaves):
                    rows.append(row := parse_port(port, leaves))
                    times.append(self._sampled_at(leaves, updates.last))
                    self._record_far_end(row, leaves, updates.last, reported)
        # Old neighbours are kept, because a switch forgets one as soon as its link goes down.
        taken = {*reported, *reported.values()}
        kept = {
            near: far
            for near, far in self._ends.items()
            if reported.get(near) == far or reported.get(far) == near or not {near, far} & taken
        }
        self._ends = kept | reported
        topology = cabling(dict.fromkeys(names.values()), self._ends, self._media)
        if topology != self._topology:
            self._topology = topology
        batch = Batch.from_rows(self._source, 0, rows, self._topology)
        return replace(batch, time=np.array(times, np.float64))

    def _is_watched(self, port: Port, leaves: list[Leaf]) -> bool:
        return not (
            _NOT_FABRIC.match(port.port)
            or not _CABLED_TYPES.search(best_text(leaves, "type"))
            or matches_any(self._settings.exclude, port.node, port.port, str(port))
        )

    def _sampled_at(self, leaves: list[Leaf], last: float) -> float:
        """Return when a port's counters arrived. Unchanged counters count as sent just now."""
        counted = max((leaf.heard for leaf in leaves if is_counter(leaf)), default=last)
        return counted if counted > last - _SAME_ROUND * self._interval else last

    def _record_far_end(
        self, row: Row, leaves: list[Leaf], now: float, reported: dict[Port, Port]
    ) -> None:
        port, module = row.port, row.details.module
        if module and module.medium:
            self._media[port] = module.medium
        far = far_end(leaves, outlived=max(self._interval, MINUTE) / 2)
        if far:
            reported[port] = far._replace(port=self._settings.adapters.get(far.port, far.port))
        if far or row.gauges.get("up") == 0:
            self._confirmed_at[port] = now
        elif port in self._ends and now - self._confirmed_at[port] > _FORGET_AFTER:
            del self._ends[port]
