"""Keeps one part of the engine that raises from stopping the others."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from fabwatch.engine.common.port_arrays import Part
from fabwatch.model.finding import Finding
from fabwatch.model.state_codec import StateCodec

_Result = TypeVar("_Result")
_Step = TypeVar("_Step")


class Failure(NamedTuple):
    since: float
    error: str


class StageFailures(Part):
    """Runs parts by name. Without `on_failure`, their exceptions are not caught."""

    def __init__(self, on_failure: Callable[[str], None] | None) -> None:
        self._on_failure = on_failure
        self.current: dict[str, Failure] = {}  # The parts that raised when last run.
        self._findings: dict[str, list[Finding]] = {}  # Each detector's latest findings.

    def sync_state(self, codec: StateCodec) -> None:
        pairs = [(name, each) for name, found in list(self._findings.items()) for each in found]
        stored = codec.rows("findings", tuple[str, Finding], pairs)
        for name, finding in stored if codec.loading else ():
            self._findings.setdefault(name, []).append(finding)

    def run(self, now: float, part: str, call: Callable[[], _Result]) -> _Result | None:
        """Return the result of the call, or None if it raised."""
        try:
            result = call()
        except Exception as error:
            if not self._on_failure:
                raise
            if part not in self.current:
                self._on_failure(part)
            since = self.current[part].since if part in self.current else now
            self.current[part] = Failure(since, f"{type(error).__name__}: {error}"[:200])
            return None
        self.current.pop(part, None)
        return result

    def detect(
        self, now: float, name: str, update: Callable[[_Step], Iterable[Finding]], step: _Step
    ) -> list[Finding]:
        """Run a detector. If it raises, repeat its last findings: nothing says they ended."""
        if (found := self.run(now, name, lambda: list(update(step)))) is None:
            found = self.repeat(name)
        self._findings[name] = found
        return found

    def repeat(self, name: str) -> list[Finding]:
        """Return a detector's last findings, without the outages that they have been charged."""
        return list(map(_already_charged, self._findings.get(name, ())))

    def revise(
        self,
        now: float,
        name: str,
        stage: Callable[[list[Finding]], Iterable[Finding]],
        findings: list[Finding],
    ) -> list[Finding]:
        """Run a revision of the findings. If it raises, return them unchanged."""
        revised = self.run(now, name, lambda: list(stage(findings)))
        return findings if revised is None else revised


def _already_charged(finding: Finding) -> Finding:
    return replace(finding, harm=finding.harm and replace(finding.harm, outages=()))
