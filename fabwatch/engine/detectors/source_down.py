"""Detects blind spots, and failures of fabwatch itself, so that silence never passes for health."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from fabwatch.engine.common.failures import Failure
from fabwatch.engine.step import Detector, Step
from fabwatch.model.finding import Finding, Severity, Subject
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Target, Verb, port_target
from fabwatch.model.rules import Rules
from fabwatch.model.source_health import AgentFailure, DeadTarget, SourceHealth, SourceWarning
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import NO_PORTS, Indices, anywhere, is_in, which
from fabwatch.util.units import duration_text, list_some, plural

SILENT_NODES = Subject("source", "silent nodes")
# Makes a finding about a gap in monitoring, which blames no port.
blind_spot = partial(Finding, kind=Kind.SOURCE_DOWN, severity=Severity.WARNING, ports=())

_ERROR_COUNTERS = ("link_downs", "symbol_errors", "rx_errors")
_COUNTED = {
    "link_downs": "link downs",
    "symbol_errors": "symbol errors",
    "rx_errors": "bad packets",
    "tx_stall_seconds": "congestion",
}
_MAX_COMMANDS = 4
_RDMA_DEVICE = re.compile(r"(mlx\d_|ib[ops]|hfi1_)\w+")  # Not the `HCA-1` of a description.


class SourceDownDetector(Detector):
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._known_silent: Indices = NO_PORTS  # Ports.
        self._partly_failing: set[str] = set()  # Sources.
        # By subject: the finding of saturated counters, and what it was made from.
        self._full: dict[str, tuple[object, Finding]] = {}

    def sync_state(self, codec: StateCodec) -> None:
        self._known_silent = codec.array("known_silent", self._known_silent)

    def update(self, step: Step) -> Iterator[Finding]:
        # Offline analysis has no sources, and a gap in a trace should page no one.
        severity = Severity.WARNING if step.inputs.sources else Severity.INFO
        timeout = self._rules.source_down.intervals * step.interval
        partly_failing, self._partly_failing = self._partly_failing, set()
        for source in step.inputs.sources:
            last = source.last_success or source.started_at
            if step.now - last >= timeout + 2 * (source.duration or 0) and (
                source.error or step.now - last >= self._rules.source_down.node_silence
            ):
                yield _failed(step, source, last)
            yield from (_warning(source, each) for each in source.warnings)
            dead = [x for x in source.dead_targets if self._is_missed(step, x)]
            if dead and (source.up or source.name in partly_failing):
                self._partly_failing.add(source.name)
                yield _dead_targets(step, source, dead)
        absences = [x for source in step.inputs.sources if source.up for x in source.absences]
        overdue = sorted((x for x in absences if self._is_overdue(step, x)), key=lambda x: x.agent)
        ports = self._silent_ports(step, {node for x in absences for node in x.nodes})
        agents = [failure for failure in overdue if not failure.collector]
        if ports.size or agents:
            level = Severity.CRITICAL if self._hears_nothing(step) else severity
            silent = _silent(step, level, ports, agents)
            self._known_silent = np.array(silent.affected_ports, np.intp)
            yield silent
        else:
            self._known_silent = ports
        if failing := [failure for failure in overdue if failure.collector]:
            yield _failing(step, failing)
        yield from self._saturated(step, severity)

    def _hears_nothing(self, step: Step) -> bool:
        """Whether every node is silent, though every source works."""
        sources = step.inputs.sources
        if not sources or not all(source.up for source in sources):
            return False
        heard = step.readings.heard.max(initial=max(source.started_at for source in sources))
        return bool(step.now - heard > self._rules.source_down.node_silence)

    def _is_overdue(self, step: Step, failure: AgentFailure) -> bool:
        timeout = self._rules.source_down.intervals * max(step.interval, failure.interval)
        if failure.announced:
            timeout = max(timeout, self._rules.node_down.longest_reboot)
        if step.now - failure.since < timeout:
            return False
        outages = step.down_log.restarts.outages  # A host that is seen to be down has its incident.
        return not any(node in outages and outages[node].is_down for node in failure.nodes)

    def _is_missed(self, step: Step, target: DeadTarget) -> bool:
        """Whether a target is overdue, and no incident of its node covers it."""
        rule, wiring = self._rules.source_down, step.wiring
        if step.now - target.since < max(rule.node_silence, rule.node_samples * step.interval):
            return False
        if (node := wiring.find_node(target.node)) is None:
            return True
        ports = wiring.ports_of(node)
        heard = step.readings.heard[ports].max(initial=-np.inf)
        is_silent = rule.node_silence < step.now - heard < self._rules.incident.forget_after
        links = wiring.link_of[ports[wiring.peer[ports] != NO_PEER]].tolist()
        is_off = bool(links) and all(link in step.down_log.state.down for link in links)
        return not (
            is_silent or is_off or wiring.nodes[node].name in step.down_log.restarts.outages
        )

    def _silent_ports(self, step: Step, accounted_for: set[str]) -> Indices:
        """Return the ports that were up on nodes that no longer answer."""
        rule, readings, wiring = self._rules.source_down, step.readings, step.wiring
        if not (late := which(readings.heard < step.now - rule.node_silence)).size:
            return late
        # Time while fabwatch itself was stopped does not count as silence.
        listening = max((source.started_at for source in step.inputs.sources), default=-np.inf)
        by = _reporting_ports(step, late)
        heard = readings.heard[by]
        silence = step.now - np.maximum(heard, listening)
        if self._known_silent.size:
            silence = np.where(is_in(late, self._known_silent), step.now - heard, silence)
        is_quiet = silence > rule.node_silence
        unheard = late[is_quiet]
        is_quiet &= silence > rule.node_samples * readings.heard_every[by]
        is_quiet &= step.now - heard < self._rules.incident.forget_after
        if not (quiet := step.rules.watched(late[is_quiet])).size:
            return quiet
        quiet = quiet[~readings.excluded[quiet] & ~readings.excluded[_reporting_ports(step, quiet)]]
        if len(working := [x.name for x in step.inputs.sources if x.up]) < len(step.inputs.sources):
            # A failing source has its own incident, but does not end this one.
            is_read = readings.read_by(_reporting_ports(step, quiet), working)
            quiet = quiet[is_read | np.isin(quiet, self._known_silent)]
        if not quiet.size:
            return quiet
        up = readings.latest("up")
        quiet = quiet[(up[quiet] != 0) & (up[wiring.far[quiet]] != 0) & wiring.current[quiet]]
        explained = [x for outage in step.down_log.restarts.outages.values() for x in outage.downs]
        quiet = quiet[~np.isin(wiring.link_of[quiet], explained)]
        answers = np.zeros(len(wiring.nodes), np.bool_)
        answers[np.delete(wiring.node_of, unheard)] = True
        # A silent switch says nothing about its hosts. One port that vanishes is `vanished`'s.
        by = _reporting_ports(step, quiet)
        quiet = quiet[
            (by == quiet) | (answers[wiring.node_of[by]] & (readings.presence.misses[by] == 0))
        ]
        answers[[wiring.node_index[x] for x in accounted_for if x in wiring.node_index]] = True
        silent: Indices = quiet[~answers[wiring.node_of[quiet]]]
        return silent

    def _saturated(self, step: Step, severity: Severity) -> Iterator[Finding]:
        groups = (
            ("saturated counters", _ERROR_COUNTERS, severity),
            ("saturated wait counters", ("tx_stall_seconds",), Severity.INFO),
        )
        readings = step.readings
        for subject, names, level in groups:
            stuck = {
                name: _monitored(step, which(track.saturated))
                for name in names
                if (track := readings.counters.get(name)) and anywhere(track.saturated)
            }
            if not any(ports.size for ports in stuck.values()):
                self._full.pop(subject, None)
                continue
            facts = step.wiring, level, {name: ports.tobytes() for name, ports in stuck.items()}
            known, finding = self._full.get(subject, (None, None))
            if not finding or facts != known:
                since = finding.began_at if finding else step.now
                finding = _full_counters(step.wiring, subject, level, since, stuck)
                self._full[subject] = facts, finding
            yield finding


def _monitored(step: Step, ports: Indices) -> Indices:
    is_left_out = step.readings.excluded[ports] | step.readings.ignored[ports]
    return step.rules.watched(ports[step.wiring.current[ports] & ~is_left_out])


def _full_counters(
    wiring: Wiring, subject: str, level: Severity, since: float, stuck: dict[str, Indices]
) -> Finding:
    ports = np.unique(np.concatenate(list(stuck.values()))).tolist()
    named = list_some([str(wiring.ports[port]) for port in ports])
    hidden = " or ".join(_COUNTED[name] for name, each in stuck.items() if each.size)
    where = named if len(ports) == 1 else f"{len(ports):,} ports: {named}"
    return blind_spot(
        severity=level,
        subject=Subject("source", subject),
        affected_ports=tuple(ports),
        began_at=since,
        summary=f"A full counter hides new {hidden} on {where}",
        cause="The counter has reached its maximum, and stays there until it is cleared.",
        remedies=(clear_counters(wiring, ports),),
        evidence={"saturated": {name: len(each) for name, each in stuck.items()}},
    )


def _reporting_ports(step: Step, ports: Indices) -> Indices:
    """Return the port that reports on each port: itself, or its switch's if it is never read."""
    unread = step.wiring.on_host[ports] & (step.readings.heard[ports] == -np.inf)
    return np.where(unread, step.wiring.far[ports], ports)


def clear_counters(wiring: Wiring, ports: Sequence[int]) -> Remedy:
    """Return a remedy whose commands clear these ports' counters, and no other port's."""
    commands = list(dict.fromkeys(_clearing_command(wiring, port) for port in ports))
    listed = "; ".join(commands[:_MAX_COMMANDS])
    if len(commands) > _MAX_COMMANDS:
        listed += f"; and the same for the other {len(commands) - _MAX_COMMANDS:,}"
    target = port_target(wiring, ports[0]) if len(ports) == 1 else None
    return Remedy(Verb.CLEAR_COUNTERS, target, listed)


def _clearing_command(wiring: Wiring, index: int) -> str:
    port = wiring.ports[index]
    device, _, number = port.port.partition("/")
    if wiring.inside_host[index]:
        return (
            f"`nvidia-smi nvlink -re -i {shlex.quote(device.removeprefix('gpu'))}` on {port.node}"
        )
    if not wiring.on_host[index] and port.guid is not None:  # An adapter's ports have other GUIDs.
        return f"`perfquery -R -G {port.guid:#018x} {port.number}`"
    if wiring.on_host[index] and _RDMA_DEVICE.fullmatch(device):
        return f"`perfquery -R -C {device} -P {shlex.quote(number or '1')}` on {port.node}"
    number = shlex.quote(str(port.number or port.port))
    return f"`perfquery -R LID {number}`, with the LID of {port}"


def _warning(source: SourceHealth, warning: SourceWarning) -> Finding:
    return blind_spot(
        severity=warning.severity,
        subject=Subject("source", f"{source.name}: {warning.topic}"),
        began_at=warning.since,
        summary=f"Source {source.name}: {warning.summary}",
        cause=warning.cause,
        remedies=(warning.remedy._replace(target=Target("source", source.name)),),
        evidence={"source": source.name},
    )


def _dead_targets(step: Step, source: SourceHealth, dead: Sequence[DeadTarget]) -> Finding:
    wiring, since = step.wiring, min(target.since for target in dead)
    nodes = [node for target in dead if (node := wiring.find_node(target.node)) is not None]
    ports = wiring.ports_of_all(np.unique(np.array(nodes, np.intp)))
    named = list_some([target.address for target in dead])
    return blind_spot(
        subject=Subject("source", f"{source.name}: targets"),
        affected_ports=tuple(ports[~step.readings.is_watched(ports, step.now)].tolist()),
        began_at=since,
        summary=f"Source {source.name} cannot read {len(dead):,} of its targets: {named}",
        cause=Counter(target.reason for target in dead).most_common(1)[0][0],
        remedies=(Remedy(Verb.RESTORE_TARGETS, Target("source", source.name)),),
        evidence={"source": source.name, "failing": len(dead), "targets": source.targets},
    )


def _blinds(step: Step, source: SourceHealth, last: float) -> bool:
    """Whether no link is being read, with this source's failure among the reasons."""
    working, ports = [x.name for x in step.inputs.sources if x.up], which(step.wiring.current)
    is_heard = step.readings.heard.max(initial=-np.inf) > (last + step.now) / 2
    if is_heard or step.readings.read_by(ports, working).any():
        return False
    return not working or bool(step.readings.read_by(ports, [source.name]).any())


def _failed(step: Step, source: SourceHealth, last: float) -> Finding:
    is_total, silent_for = _blinds(step, source, last), duration_text(step.now - last)
    return blind_spot(
        severity=Severity.CRITICAL if is_total else Severity.WARNING,
        subject=Subject("source", source.name),
        began_at=last,
        summary=f"Source {source.name} has given nothing for {silent_for}"
        + ", so no link is being read" * is_total,
        cause=source.error or "The source has not answered.",
        remedies=(Remedy(Verb.RESTORE_SOURCE, Target("source", source.name)),),
        evidence={"source": source.name, "seconds_silent": round(step.now - last)},
    )


def _silent(
    step: Step, severity: Severity, ports: Indices, agents: Sequence[AgentFailure]
) -> Finding:
    wiring = step.wiring
    names = [wiring.nodes[node].name for node in np.unique(wiring.node_of[ports]).tolist()]
    names = list(dict.fromkeys([*names, *(failure.agent for failure in agents)]))
    heard = step.readings.heard[_reporting_ports(step, ports)]
    since = min([float(heard.min(initial=np.inf)), *(x.since for x in agents)])
    cause = "Their links are not known to be down, but they have stopped answering."
    if agents:
        reasons = Counter(failure.reason for failure in agents)
        said = (f"on {plural(count, 'node')} it {why}" for why, count in reasons.items())
        cause = f"The agent does not report: {', '.join(said)}."
        theirs = [
            wiring.node_index[x] for one in agents for x in one.nodes if x in wiring.node_index
        ]
        ports = np.union1d(ports, which(np.isin(wiring.node_of, theirs) & wiring.current))
    return blind_spot(
        severity=severity,
        subject=SILENT_NODES,
        affected_ports=tuple(ports.tolist()),
        began_at=since,
        summary=f"No counters from {plural(len(names), 'node')}: {list_some(names)}",
        cause=cause,
        remedies=(Remedy(Verb.CHECK_AGENTS if agents else Verb.CHECK_NODES),),
        evidence={"nodes": len(names), "seconds_silent": round(step.now - since)},
    )


def _failing(step: Step, failing: Sequence[AgentFailure]) -> Finding:
    names = [f"{failure.collector} on {failure.agent}" for failure in failing]
    since = min(failure.since for failure in failing)
    return blind_spot(
        subject=Subject("source", "agents' collectors"),
        began_at=since,
        summary=f"Agents have {plural(len(names), 'failing collector')}: {list_some(names)}",
        cause=Counter(failure.reason for failure in failing).most_common(1)[0][0],
        remedies=(Remedy(Verb.READ_AGENT_LOG),),
        evidence={"collectors": len(names), "seconds_silent": round(step.now - since)},
    )


class SelfHealthDetector(Detector):
    def __init__(self, rules: Rules) -> None:
        self._since: float | None = None
        self._failed_at: float | None = None

    def update(self, step: Step) -> Iterator[Finding]:
        storage_error = step.inputs.storage_error
        self._since = (self._since or step.now) if storage_error else None
        if storage_error and self._since:
            yield blind_spot(
                subject=Subject("source", "state"),
                began_at=self._since,
                summary="fabwatch cannot write its state, so a restart would lose recent changes",
                cause=f"It {storage_error}."
                if storage_error.startswith("cannot")
                else storage_error,
                remedies=(Remedy(Verb.FREE_DISK_SPACE),),
                evidence={"source": "state"},
            )
        failed = {
            name: Failure(self._failed_at or step.now, x)
            for name, x in step.inputs.failures.items()
        }
        self._failed_at = (self._failed_at or step.now) if failed else None
        if failed := failed | dict(step.failures):
            yield blind_spot(
                subject=Subject("source", "engine"),
                began_at=min(each.since for each in failed.values()),
                summary=f"Part of fabwatch is failing: {list_some(list(failed))}",
                cause="A fault in fabwatch: "
                + list_some(
                    [f"{name} raised {each.error}" for name, each in failed.items()], 3, "; "
                ),
                remedies=(Remedy(Verb.REPORT_BUG),),
                evidence={"source": "engine", "parts": list(failed)},
            )
