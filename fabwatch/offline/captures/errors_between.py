"""Detects errors between two captures. A high count makes up for the lack of samples."""

from collections.abc import Iterator

import numpy as np

from fabwatch.engine.common.statistics import poisson_lower
from fabwatch.engine.detectors.link_errors import MEASURES
from fabwatch.engine.ingest.readings import ErrorSample
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Severity, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Verb, at_port
from fabwatch.model.rules import Rules
from fabwatch.util.units import rounded


class ErrorsBetween:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._found: dict[tuple[str, int], Finding] = {}  # Each stands until its next sample.

    def update(self, step: Step) -> Iterator[Finding]:
        measures = [
            (step.readings.errors(x.counter, x.gauge), x.counter, x.limit, x.label)
            for x in MEASURES
        ]
        measures.append((step.readings.raw_ber.get(None), "raw_ber", "raw", "raw bit errors"))
        for sample, name, limit, label in measures:
            if sample:
                self._judge(step, sample, name, limit, label)
        bounced = {each.subject for each in step.findings if each.kind is Kind.FLAP}
        # Training makes errors, and a link trains whenever either of its nodes restarts.
        for finding in sorted(self._found.values(), key=lambda x: (x.rank, -x.magnitude)):
            trained = step.down_log.disturbed_at[finding.ports[0]] > finding.began_at
            if not trained or finding.subject in bounced:
                yield finding

    def _judge(self, step: Step, sample: ErrorSample, name: str, limit: str, label: str) -> None:
        self._found = {
            (measure, port): finding
            for (measure, port), finding in self._found.items()
            if measure != name or np.isnan(sample.errors[port])
        }
        ports = np.flatnonzero(sample.errors >= self._rules.link_errors.samples)
        allowed = step.readings.limits(limit)[ports]
        sure = poisson_lower(sample.errors[ports]) / sample.bits[ports]
        notice = allowed * (self._rules.link_errors.notice_share if limit == "symbol" else 1)
        warns = (sure > allowed) & (sample.errors[ports] >= self._rules.audit.errors)
        for row in np.flatnonzero(sure > notice).tolist():
            port, allowed_ratio = int(ports[row]), float(allowed[row])
            self._found[name, port] = _finding(
                step, sample, port, allowed_ratio, warns[row], name, label
            )


def _finding(
    step: Step, sample: ErrorSample, port: int, limit: float, warns: bool, name: str, label: str
) -> Finding:
    wiring, link = step.wiring, int(step.wiring.link_of[port])
    ratio = float(sample.errors[port] / sample.bits[port])
    since = float(sample.at[port] - sample.span[port])
    verbs = (Verb.CLEAN_AND_RESEAT, Verb.REPLACE_CABLE) if warns else (Verb.CAPTURE_AGAIN,)
    return Finding(
        kind=Kind.LINK_ERRORS,
        severity=Severity.WARNING if warns else Severity.INFO,
        subject=step.subject(link),
        ports=wiring.ends(link),
        began_at=since,
        summary=(
            f"{wiring.link_name(link)} has {label} at {ratio:.1e} per bit,"
            f" against a limit of {limit:.0e}"
        ),
        cause=f"A poor signal into {wiring.ports[port]}, steadily or in one burst.",
        remedies=at_port(wiring, port, *verbs),
        evidence={
            "measure": name,
            "receiver": str(wiring.ports[port]),
            "ratio": rounded(ratio),
            "limit": rounded(limit),
        },
        magnitude=ratio / limit,
        harm=TrafficEffect((link,), since, error_ratio=0 if name == "raw_ber" else ratio),
    )
