"""Detects fabwatch's own failures: it cannot write its state, or a part raises an exception."""

from collections.abc import Iterator

from fabwatch.engine.common.failures import Failure
from fabwatch.engine.detectors.base import Detector
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Severity, Subject
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Verb
from fabwatch.model.rules import Rules
from fabwatch.util.units import list_some


class SelfHealthDetector(Detector):
    def __init__(self, rules: Rules) -> None:
        self._since: float | None = None
        self._failed_at: float | None = None

    def update(self, step: Step) -> Iterator[Finding]:
        storage_error = step.inputs.storage_error
        self._since = (self._since or step.now) if storage_error else None
        if storage_error and self._since:
            yield Finding(
                kind=Kind.SOURCE_DOWN,
                severity=Severity.WARNING,
                subject=Subject("source", "state"),
                ports=(),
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
            yield Finding(
                kind=Kind.SOURCE_DOWN,
                severity=Severity.WARNING,
                subject=Subject("source", "engine"),
                ports=(),
                began_at=min(each.since for each in failed.values()),
                summary=f"Part of fabwatch is failing: {list_some(list(failed))}",
                cause="A fault in fabwatch: "
                + list_some(
                    [f"{name} raised {each.error}" for name, each in failed.items()], 3, "; "
                ),
                remedies=(Remedy(Verb.REPORT_BUG),),
                evidence={"source": "engine", "parts": list(failed)},
            )
