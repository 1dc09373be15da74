"""What fabwatch cannot see. Silence must never pass for a healthy fabric."""

from collections.abc import Iterator

import numpy as np

from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Kind, Severity, Subject
from fabwatch.model.rules import Rules
from fabwatch.model.snapshot import SourceHealth
from fabwatch.model.units import duration_text, plural

SILENT_NODES = Subject("source", "silent nodes")

_ERROR_COUNTERS = ("link_downs", "symbol_errors", "rx_errors")
_NAMED = 5


class SourceDownDetector:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._saturated_since: dict[str, float] = {}

    def update(self, step: Step) -> Iterator[Finding]:
        # Offline there are no sources, and nobody to page for what a trace lacks.
        severity = Severity.WARNING if step.inputs.sources else Severity.INFO
        patience = self._rules.source_down.intervals * step.interval
        for source in step.inputs.sources:
            last = source.last_success or source.started_at
            if step.now - last >= patience + 2 * (source.duration or 0) and (
                source.error or step.now - last >= self._rules.source_down.node_silence
            ):
                yield _failed(step, source, last)
        if all(source.up for source in step.inputs.sources):
            yield from self._silent_nodes(step, severity)
        yield from self._saturated(step, severity)

    def _silent_nodes(self, step: Step, severity: Severity) -> Iterator[Finding]:
        rule, readings, wiring = self._rules.source_down, step.readings, step.wiring
        silence = step.now - readings.heard
        quiet = np.flatnonzero(silence > rule.node_silence)
        quiet = quiet[silence[quiet] > rule.node_samples * readings.heard_every[quiet]]
        quiet = quiet[silence[quiet] < self._rules.incident.forget_after]
        if not quiet.size:
            return
        up = readings.latest("up")
        quiet = quiet[(up[quiet] != 0) & (up[wiring.far[quiet]] != 0) & wiring.current[quiet]]
        explained = [x for outage in step.ledger.restarts.outages.values() for x in outage.downs]
        quiet = quiet[~np.isin(wiring.link_of[quiet], explained)]
        counts = np.bincount(wiring.node_of[quiet], minlength=len(wiring.nodes))
        names = [
            wiring.nodes[node].name
            for node in np.flatnonzero(counts).tolist()
            if silence[wiring.ports_of(node)].min() > rule.node_silence
        ]
        if not names:
            return
        ports = quiet[np.isin(wiring.node_of[quiet], [wiring.node_index[name] for name in names])]
        since = float(readings.heard[ports].min())
        yield Finding(
            kind=Kind.SOURCE_DOWN,
            severity=severity,
            subject=SILENT_NODES,
            ports=(),
            affected_ports=tuple(ports.tolist()),
            began_at=since,
            summary=f"No counters from {plural(len(names), 'node')}: {_some(names)}",
            cause="Their links are not known to be down, but they have stopped answering.",
            action="Check that these nodes are running and can be reached.",
            evidence={"nodes": len(names), "seconds_silent": round(step.now - since)},
        )

    def _saturated(self, step: Step, severity: Severity) -> Iterator[Finding]:
        groups = (
            ("saturated counters", _ERROR_COUNTERS, severity, "errors and link losses"),
            ("saturated wait counters", ("tx_stall_seconds",), Severity.INFO, "congestion"),
        )
        for subject, names, level, hidden in groups:
            tracks = {name: step.readings.counters.get(name) for name in names}
            stuck = {
                name: np.flatnonzero(track.saturated & step.wiring.current)
                for name, track in tracks.items()
                if track and track.saturated.any()
            }
            if not any(ports.size for ports in stuck.values()):
                self._saturated_since.pop(subject, None)
                continue
            ports = np.unique(np.concatenate(list(stuck.values()))).tolist()
            named = _some([str(step.wiring.ports[port]) for port in ports[: _NAMED + 1]])
            yield Finding(
                kind=Kind.SOURCE_DOWN,
                severity=level,
                subject=Subject("source", subject),
                ports=(),
                affected_ports=tuple(ports),
                began_at=self._saturated_since.setdefault(subject, step.now),
                summary=f"Blind to {hidden} on {plural(len(ports), 'port')}: {named}",
                cause="Their counters are stuck at the maximum, and have no 64-bit twin.",
                action=(
                    "Clear them with `ibqueryerrors --clear-errors`. It resets the whole fabric's"
                    " error counters, for other tools too."
                ),
                evidence={"saturated": {name: len(each) for name, each in stuck.items()}},
            )


def _failed(step: Step, source: SourceHealth, last: float) -> Finding:
    return Finding(
        kind=Kind.SOURCE_DOWN,
        severity=Severity.WARNING,
        subject=Subject("source", source.name),
        ports=(),
        began_at=last,
        summary=f"Source {source.name} has given nothing for {duration_text(step.now - last)}",
        cause=source.error or "It has not answered.",
        action=f"Restore source {source.name}. Until then, what it reports goes unseen.",
        evidence={"source": source.name, "seconds_silent": round(step.now - last)},
    )


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (" and more" if len(names) > _NAMED else "")
