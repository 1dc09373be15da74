"""Planned work: it is no flap and no loss, and it ends with a list of what came back worse."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from fabwatch.engine.controls.condition import Condition, conditions, worsening
from fabwatch.engine.controls.silences import Silences
from fabwatch.engine.port_arrays import PortArrays, column
from fabwatch.engine.readings import Readings
from fabwatch.model.arrays import Indices, which
from fabwatch.model.controls import WindowReport
from fabwatch.model.finding import Finding, Harm, Subject
from fabwatch.model.keeper import Keeper
from fabwatch.model.rules import Rules


class Maintenance(PortArrays):
    until = column(np.float64, -np.inf)  # The last moment at which the port was worked on.

    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self._rules = rules
        self._before: dict[int, dict[int, Condition]] = {}  # By window, then by port.
        self._peers: dict[int, dict[int, int]] = {}
        self._ever = False
        self.reports: list[WindowReport] = []  # Of those that ended in this step.

    def keep(self, keeper: Keeper) -> None:
        super().keep(keeper)
        self._before = keeper.value("before", dict[int, dict[int, Condition]], self._before)
        self._peers = keeper.value("peers", dict[int, dict[int, int]], self._peers)
        self._ever = bool((self.until > -np.inf).any())

    def compared_ports(self) -> Iterator[int]:
        """Those that the open windows' reports may name."""
        for peers in self._peers.values():
            yield from (*peers, *peers.values())

    def begin(self, readings: Readings, silences: Silences) -> None:
        """Call it before the step's batches are taken, which may already show the work."""
        for window in (each for each in silences.active if each.maintenance):
            if window.id not in self._before:
                ports = which(silences.ports(window)[: readings.size])
                self._before[window.id] = conditions(readings, ports) if ports.size else {}
                peers = readings.wiring.peer[ports].tolist() if ports.size else []
                self._peers[window.id] = dict(zip(ports.tolist(), peers, strict=True))

    def update(self, now: float, readings: Readings, silences: Silences) -> None:
        self.fit(readings.size)
        windows = {each.id: each for each in silences.active if each.maintenance}
        for window in windows.values():
            self.excuse(which(silences.ports(window)), now)
        self.reports = [self._report(x, readings) for x in list(self._before) if x not in windows]

    def excuse(self, ports: Indices, until: float) -> None:
        self.until[ports], self._ever = np.maximum(self.until[ports], until), True

    def sift(
        self, now: float, findings: Iterable[Finding], is_open: Callable[[Subject], bool]
    ) -> Iterator[Finding]:
        """Nothing opens on links that are being worked on, and what was open costs nothing."""
        for finding in findings:
            ports = list(finding.ports or finding.affected_ports) if self._ever else []
            until = float(self.until[ports].min()) if ports else -np.inf
            harm = finding.harm
            if until >= now:
                at_risk = Harm(harm.links) if harm else None
                yield from [replace(finding, harm=at_risk)] if is_open(finding.subject) else []
            elif harm and harm.since is not None and harm.since < until:
                yield replace(finding, harm=replace(harm, since=until))
            else:
                yield finding

    def _report(self, window: int, readings: Readings) -> WindowReport:
        wiring, before, peers = readings.wiring, self._before.pop(window), self._peers.pop(window)
        ports, worse = np.fromiter(before, np.intp), dict[int, str]()
        for port, now in conditions(readings, ports).items():
            link, was = int(wiring.link_of[port]), peers[port]
            if not wiring.current[port]:
                continue  # Its device was replaced.
            if (
                was >= 0
                and wiring.peer[port] >= 0
                and str(wiring.ports[was]) != str(wiring.ports[wiring.peer[port]])
            ):
                text = f"{wiring.link_name(port)} is new: {wiring.ports[port]} was cabled to"
                worse[link] = f"{text} {wiring.ports[was]}"
            elif found := worsening(self._rules, before[port], now):
                worse.setdefault(link, f"{wiring.link_name(port)} {found[1]}")
        return WindowReport(window, len(set(wiring.link_of[ports])), tuple(sorted(worse.values())))
