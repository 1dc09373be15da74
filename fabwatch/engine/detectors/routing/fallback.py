"""Follows a subnet manager's log, to see whether the routing engine that it wants has given up."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Severity, Subject, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.log_line import LineType, LogLine, Origin
from fabwatch.model.remedy import Remedy, Verb
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec

_GAVE_UP = re.compile(r"([\w-]+): cannot build")


@dataclass(slots=True)
class _Fallback:
    since: float
    reason: str
    wanted: str | None = None
    used: str | None = None
    is_routing: bool = True  # The next tables are those of the engine that it fell back to.
    has_restarted: bool = False  # It may now want another engine.


class Fallbacks(Part):
    def __init__(self, rules: Rules) -> None:
        self._rule = rules.routing
        self._open: dict[str, _Fallback] = {}  # By source.
        self.engine: str | None = None  # The last that configured the tables.

    def sync_state(self, codec: StateCodec) -> None:
        self._open = codec.value("open", dict[str, _Fallback], self._open)
        self.engine = codec.value("engine", str | None, self.engine)

    def update(self, step: Step) -> Iterator[Finding]:
        if any(x.kind is Kind.SUBNET_MANAGER and "after" in x.evidence for x in step.findings):
            # Another master has routed since, and the old one's log has ended.
            self._open = {x: y for x, y in self._open.items() if self._is_new(step, y)}
        if configured := tuple(f"{each.name}/" for each in step.inputs.sources):
            self._open = {x: y for x, y in self._open.items() if f"{x}/".startswith(configured)}
        for batch, _ in step.batches:
            for line in batch.lines:
                if line.origin is not Origin.JOB:
                    self._read(batch.source.name, line, min(line.time or step.now, step.now))
        is_final = any(x.source.final or x.is_last for x, _ in step.batches)
        for source, fallback in self._open.items():
            # While a switch boots, a fat tree may be none for one sweep.
            if is_final or not step.inputs.sources or not self._is_new(step, fallback):
                yield self._finding(source, fallback)

    def _is_new(self, step: Step, fallback: _Fallback) -> bool:
        return step.now - fallback.since < self._rule.after

    def _read(self, source: str, line: LogLine, time: float) -> None:
        fallback, reason = self._open.get(source), line.reason or ""
        if line.type is LineType.ROUTING_FALLBACK:
            fallback = self._open.setdefault(source, _Fallback(time, reason))
            if (named := _GAVE_UP.search(reason)) and (
                fallback.has_restarted or not fallback.wanted
            ):
                fallback.wanted, fallback.has_restarted = named[1], False
            fallback.is_routing = True
        elif line.type is LineType.ROUTES_CONFIGURED:
            self.engine = reason
            if fallback and fallback.is_routing and reason != fallback.wanted:
                fallback.used, fallback.is_routing = reason, False
            elif fallback and (fallback.has_restarted or reason != fallback.used):
                del self._open[source]
        elif line.type is LineType.MANAGER_STATE and fallback:
            fallback.has_restarted = True
            if reason == "STANDBY":
                del self._open[source]

    def _finding(self, source: str, fallback: _Fallback) -> Finding:
        wanted, used = fallback.wanted or "its routing engine", fallback.used or "the default"
        return Finding(
            kind=Kind.ROUTING,
            severity=Severity.WARNING,
            subject=Subject("source", f"routing engine ({source})"),
            ports=(),
            began_at=fallback.since,
            summary=f"The subnet manager fell back from {wanted} to {used}",
            cause=f'Its log says "{fallback.reason}". No host is cut off by this, but the routes'
            " may be uneven, have credit loops, or lack adaptive routing.",
            remedies=(Remedy(Verb.RESTORE_ENGINE, detail=wanted),),
            evidence={"problem": "fallback", "wanted": fallback.wanted, "engine": fallback.used},
            harm=TrafficEffect(priced=False),
            clear_after=self._rule.clear_after,
        )
