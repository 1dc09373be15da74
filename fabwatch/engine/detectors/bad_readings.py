"""Detects a source that often gives readings that cannot be true."""

from collections.abc import Iterator

from fabwatch.engine.step import Detector, Step
from fabwatch.model.finding import Finding, Severity, Subject
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Target, Verb
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.units import rounded


class BadReadingsDetector(Detector):
    def __init__(self, rules: Rules) -> None:
        self._rule = rules.bad_readings
        self._reported: dict[str, tuple[float, bool]] = {}  # Since when, and whether it warns.

    def sync_state(self, codec: StateCodec) -> None:
        self._reported = codec.value("reported", dict[str, tuple[float, bool]], self._reported)

    def update(self, step: Step) -> Iterator[Finding]:
        rule, bad = self._rule, step.readings.bad
        reported, self._reported = self._reported, {}
        for source, record in bad.records.items():
            first = record.occasions[0]
            is_often = len(record.occasions) >= rule.times and step.now - first <= rule.within
            if not is_often and source not in reported:
                continue
            since, warns = reported.get(source, (first, False))
            share = min(record.bad / max(record.read, 1), 1)
            is_lasting = record.last - since >= (rule.times - 1) * rule.counts_again
            warns = is_lasting and share >= rule.warn_share / (2 if warns else 1)
            self._reported[source] = since, warns
            yield Finding(
                kind=Kind.BAD_READINGS,
                severity=Severity.WARNING if warns else Severity.INFO,
                subject=Subject("source", f"{source}: readings"),
                ports=(),
                began_at=since,
                summary=f"Source {source} often gives readings that cannot be true",
                cause=f"A fault in it, or two agents on one host. Lately {record.example}.",
                remedies=(Remedy(Verb.CHECK_SOURCE, Target("source", source)),),
                evidence={
                    "source": source,
                    "bad_readings": sum(bad.counts[source].values()),
                    "share": rounded(share),
                },
            )
