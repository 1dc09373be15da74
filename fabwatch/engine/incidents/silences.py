"""Applies silences and maintenance windows.

A window also suppresses faults during planned work, and reports the links that came back worse.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from enum import IntEnum

import numpy as np

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.incidents.condition import Condition, Visibility, conditions, worsening
from fabwatch.engine.ingest.counters import GAP_INTERVALS
from fabwatch.engine.ingest.readings import Readings
from fabwatch.model.controls import Silence, WindowReport
from fabwatch.model.finding import Finding, TrafficEffect
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wiring import Wiring, covered
from fabwatch.util.arrays import Bools, Indices, which
from fabwatch.util.records import replace

_MISSED = "fabwatch was stopped, or took no reading, from the start of the window to its end"


class Silences:
    """Finds which links and incidents the silences cover."""

    def __init__(self) -> None:
        self.active: list[Silence] = []
        self.ends: dict[int, float] = {}
        self.unreported: list[int] = []  # The windows that have ended, and have no report yet.
        self._wiring: Wiring | None = None
        self.ports: dict[int, Bools] = {}  # By silence, the ports that it covers.

    def update(self, now: float, wiring: Wiring, silences: Sequence[Silence]) -> None:
        """Find the active silences. Their ports are cached until the wiring changes."""
        known = self.ports if wiring is self._wiring else {}
        self.active, self._wiring = [each for each in silences if each.holds_at(now)], wiring
        self.ends = {each.id: each.ends for each in silences}
        self.unreported = [
            x.id for x in silences if x.maintenance and not x.report and x.starts < x.ends <= now
        ]
        self.ports = {
            each.id: known[each.id] if each.id in known else covered(wiring, each.patterns)
            for each in self.active
            if each.patterns
        }

    def covering(self, key: str, lead: Finding) -> list[Silence]:
        """Return the silences of an incident. A silence must cover all of its links."""
        if not self.active:
            return []
        ports, cut_off = list(lead.scope), list(lead.cut_off)
        return [
            each
            for each in self.active
            if each.key in (None, key)
            and (not each.kinds or lead.kind in each.kinds)
            and (not each.patterns or (ports and self.ports[each.id][ports].all()))
            and (not (each.maintenance and each.patterns) or self.ports[each.id][cut_off].all())
        ]


class _Outcome(IntEnum):
    """How a link came back from a window. If its two ends differ, the lower value counts."""

    MISSING = 0
    WORSE = 1
    UNCHECKED = 2


class Maintenance(PortArrays):
    until = column(np.float64, -np.inf)  # The last moment at which the port was worked on.

    def __init__(self, rules: Rules, interval: float) -> None:
        super().__init__()
        self._rules, self._interval = rules, interval
        self._started: float | None = None
        self._began: dict[int, float] = {}  # By window.
        self._before: dict[int, dict[int, Condition]] = {}  # By window, then by port.
        self._peers: dict[int, dict[int, int]] = {}
        self._reported: set[int] = set()
        self._any_worked_on = False

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._before = codec.value("before", dict[int, dict[int, Condition]], self._before)
        self._peers = codec.value("peers", dict[int, dict[int, int]], self._peers)
        self._began = codec.value("began", dict[int, float], self._began)
        self._any_worked_on = bool((self.until > -np.inf).any())

    def compared_ports(self) -> Iterator[int]:
        """Yield the ports that the open windows' reports may name."""
        for peers in self._peers.values():
            yield from (*peers, *peers.values())

    def open_windows(self, readings: Readings, silences: Silences) -> None:
        """Record the condition of the ports in each window that has just started."""
        for window in (each for each in silences.active if each.maintenance):
            if window.id not in self._before:
                self._began[window.id] = window.starts
                ports = which(silences.ports[window.id][: readings.size])
                self._before[window.id] = conditions(readings, ports) if ports.size else {}
                peers = readings.wiring.peer[ports].tolist() if ports.size else []
                self._peers[window.id] = dict(zip(ports.tolist(), peers, strict=True))

    def update(self, now: float, readings: Readings, silences: Silences) -> list[WindowReport]:
        """Mark the ports that are being worked on. Return the reports of windows that ended."""
        self.fit(readings.size)
        windows = {each.id: each for each in silences.active if each.maintenance}
        for window in windows.values():
            self.suppress_until(which(silences.ports[window.id]), now)
        self._started, reports = self._started or now, []
        for over in [each for each in self._before if each not in windows]:
            ended = min(silences.ends.get(over, -np.inf), now)
            if not self._awaits_samples(now, over, ended, readings):
                reports.append(self._report(now, over, ended, readings))
                for known in (self._before, self._peers, self._began):
                    known.pop(over, None)
        reported = self._reported.union(report.silence for report in reports)
        missed = (x for x in silences.unreported if x not in self._before and x not in reported)
        reports += (WindowReport(window, 0, (), unchecked=(_MISSED,)) for window in missed)
        self._reported = set(silences.unreported) - self._before.keys()
        return reports

    def suppress_until(self, ports: Indices, until: float) -> None:
        self.until[ports], self._any_worked_on = np.maximum(self.until[ports], until), True

    def drop_in_maintenance(
        self, now: float, findings: Iterable[Finding], is_open: Callable[[Finding], bool]
    ) -> Iterator[Finding]:
        """Drop new findings on links that are being worked on. Open ones stay, at no cost."""
        if not self._any_worked_on:
            yield from findings
            return
        for finding in findings:
            # Routes into a link that is being worked on cut off hosts that are not.
            ports = list(finding.cut_off or finding.scope)
            until = float(self.until[ports].min()) if ports else -np.inf
            harm = finding.harm
            if until >= now:
                at_risk = TrafficEffect(harm.links) if harm else None
                yield from [replace(finding, harm=at_risk)] if is_open(finding) else []
            elif harm and harm.since is not None and harm.since < until:
                yield replace(finding, harm=replace(harm, since=until))
            else:
                yield finding

    def _awaits_samples(self, now: float, window: int, ended: float, readings: Readings) -> bool:
        """Whether a port has not been read since the end, and is not yet overdue."""
        assert self._started
        timeout = self._rules.source_down.intervals * self._interval
        if now - max(ended, self._started) >= max(timeout, self._rules.link_down.after):
            return False
        view = Visibility(now, self._interval, readings)
        return any(
            view.is_older(port, ended) and (view.is_seen(port) or now - self._started < timeout)
            for port in _successors(readings.wiring, self._before[window]).values()
        )

    def _report(self, now: float, window: int, ended: float, readings: Readings) -> WindowReport:
        wiring, before, peers = readings.wiring, self._before[window], self._peers[window]
        view = Visibility(now, self._interval, readings)
        # Light and BER from before the window say nothing of the work, unless it was that short.
        since = min(self._began.get(window, -np.inf), now - GAP_INTERVALS * self._interval)
        present = _successors(wiring, before)
        after = conditions(readings, np.fromiter(present.values(), np.intp))
        links, found = set[int](), dict[int, tuple[_Outcome, str]]()
        for old, port in present.items():
            was, peer = peers[old], wiring.peer.item(port)
            is_unused = max(was, peer) < 0 and not before[old].gbps > 0
            if is_unused or readings.are_ignored((port,)) or readings.rules.ignores((port,)):
                continue
            link, name = wiring.link_of.item(port), wiring.link_name(port)
            links.add(link)
            outcome: tuple[_Outcome, str] | None
            if min(was, peer) >= 0 and str(wiring.ports[was]) != str(wiring.ports[peer]):
                text = f"{name} is new: {wiring.ports[port]} was cabled to {wiring.ports[was]}"
                outcome = _Outcome.WORSE, text
            else:
                outcome = self._compare(view, port, before[old], after[port], since)
            if not outcome and view.is_older(port, ended):
                outcome = _Outcome.UNCHECKED, f"{wiring.ports[port]} was last read before the end"
            if outcome and (link not in found or outcome[0] < found[link][0]):
                found[link] = outcome
        worse = sorted(text for x, text in found.values() if x is not _Outcome.UNCHECKED)
        unchecked = sorted(text for x, text in found.values() if x is _Outcome.UNCHECKED)
        missing = sum(x is _Outcome.MISSING for x, _ in found.values())
        return WindowReport(window, len(links), tuple(worse), missing, tuple(unchecked))

    def _compare(
        self, view: Visibility, port: int, before: Condition, now: Condition, since: float
    ) -> tuple[_Outcome, str] | None:
        """Judge one end of a link. None means that it is as before."""
        ends = view.wiring.ends(port)
        if unseen := view.why_unseen(ends):
            was_working = before.gbps > 0 and max(map(view.last_seen, ends)) > -np.inf
            return _Outcome.MISSING if was_working else _Outcome.UNCHECKED, unseen
        if not_up := view.why_not_up(port):
            if before.gbps > 0:
                return _Outcome.MISSING, not_up
            return _Outcome.UNCHECKED, f"{not_up}, and was not up before"
        if found := worsening(view.rules.of(port), before, now):
            return _Outcome.WORSE, f"{view.wiring.link_name(port)} {found[1]}"
        is_read = view.last_seen(port) > -np.inf  # Many links are only ever read at one end.
        if is_read and (reason := view.why_unseen((port,)) or view.why_stale(port, since)):
            return _Outcome.UNCHECKED, reason
        return None


def _successors(wiring: Wiring, ports: Collection[int]) -> dict[int, int]:
    """Map each port to itself or, if its device was replaced, to the one that took its name."""
    if all(wiring.current[port] for port in ports):
        return {port: port for port in ports}
    named = {str(wiring.ports[port]): port for port in which(wiring.current).tolist()}
    return {port: named.get(str(wiring.ports[port]), port) for port in ports}
