"""Applies a receiver's filters."""

from collections.abc import Sequence

import numpy as np

from fabwatch.formats.hostlist import parse_patterns, parse_racks
from fabwatch.model.actions import Action
from fabwatch.model.incident import Incident
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.wiring import covered
from fabwatch.util.hostnames import NodeSelector
from fabwatch_exporters.receivers.base import ReceiverSettings


class Selection:
    """Selects links by their ends. Whatever has one such link passes, as does what has no link."""

    def __init__(self, settings: ReceiverSettings) -> None:
        self._settings, nodes = settings, (settings.nodes, settings.exclude_nodes)
        patterns = *map(parse_patterns, nodes), parse_racks(settings.racks)
        self._nodes, self._excluded, self._racks = (
            NodeSelector(each, ignore_case=True) for each in patterns
        )
        self._is_everywhere = not (any(patterns) or settings.tiers)

    def is_in_hours(self, time: float) -> bool:
        return not self._settings.hours or any(x.holds_at(time) for x in self._settings.hours)

    def has_incident(self, snapshot: Snapshot, incident: Incident) -> bool:
        return (
            incident.severity.level >= self._settings.min_severity.level
            and (not self._settings.kinds or incident.kind in self._settings.kinds)
            and self._has_any(snapshot, incident.lead.scope)
        )

    def has_action(self, snapshot: Snapshot, action: Action) -> bool:
        wiring = snapshot.wiring
        ports = [x for x in map(wiring.index_of, action.ports) if x is not None]
        if not action.ports and (host := wiring.find_node(action.target)) is not None:
            ports = wiring.ports_of(host).tolist()
        names = [x[:2] for x in action.ports] or [(action.target, "")]
        return self._has_any(snapshot, ports) if ports else self._has_names(names)

    def has_window(self, snapshot: Snapshot, patterns: Sequence[str]) -> bool:
        if self._is_everywhere:
            return True
        return self._has_any(snapshot, np.flatnonzero(covered(snapshot.wiring, patterns)).tolist())

    def _has_any(self, snapshot: Snapshot, ports: Sequence[int]) -> bool:
        return self._is_everywhere or not ports or any(self._has_link(snapshot, x) for x in ports)

    def _has_link(self, snapshot: Snapshot, port: int) -> bool:
        settings, wiring = self._settings, snapshot.wiring
        ends = port, wiring.far.item(port)
        racks = filter(None, (wiring.details(end, snapshot.details).rack for end in ends))
        return (
            self._has_names([wiring.ports[end][:2] for end in ends])
            and (not settings.racks or any(map(self._racks.matches, racks)))
            and (not settings.tiers or wiring.tier(port) in settings.tiers)
        )

    def _has_names(self, ends: Sequence[tuple[str, str]]) -> bool:
        return not any(self._excluded.matches_port(*end) for end in ends) and (
            not self._settings.nodes or any(self._nodes.matches_port(*end) for end in ends)
        )
