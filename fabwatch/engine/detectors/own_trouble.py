"""fabwatch's own trouble: it cannot write its state."""

from collections.abc import Iterator

from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Kind, Severity, Subject
from fabwatch.model.rules import Rules


class OwnTroubleDetector:
    def __init__(self, rules: Rules) -> None:
        self._since: float | None = None

    def update(self, step: Step) -> Iterator[Finding]:
        trouble = step.inputs.trouble
        self._since = (self._since or step.now) if trouble else None
        if trouble and self._since:
            yield Finding(
                kind=Kind.SOURCE_DOWN,
                severity=Severity.WARNING,
                subject=Subject("source", "state"),
                ports=(),
                began_at=self._since,
                summary="fabwatch cannot write its state, so a restart would lose what is new",
                cause=f"It {trouble}." if trouble.startswith("cannot") else trouble,
                action="Make room in its state folder. Detection and alerts go on meanwhile.",
                evidence={"source": "state"},
            )
