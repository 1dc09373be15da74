"""Detects errors that get past FEC, and a raw BER that stays over its limit."""

from collections.abc import Iterator

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.common.statistics import Persistence
from fabwatch.engine.detectors.error_runs import CLEAR_SHARE, MEASURES, Excess, Runs
from fabwatch.engine.detectors.ethernet_errors import EthernetErrors
from fabwatch.engine.ingest.readings import ErrorSample
from fabwatch.engine.step import Detector, Step
from fabwatch.model.finding import Finding, Severity, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Verb, at_port
from fabwatch.util.arrays import Floats, which
from fabwatch.util.units import rounded


class LinkErrorsDetector(Detector):
    def __init__(self) -> None:
        self._runs = [Runs(measure) for measure in MEASURES]
        self._ethernet = EthernetErrors()
        self._raw = Persistence()

    def parts(self) -> dict[str, Part]:
        runs = {x.counter: each for x, each in zip(MEASURES, self._runs, strict=True)}
        return {"raw": self._raw, "ethernet": self._ethernet, **runs}

    def update(self, step: Step) -> Iterator[Finding]:
        self._ethernet.update(step)
        excesses = [excess for runs in self._runs for excess in runs.update(step, self._ethernet)]
        raw = {each.port: each for each in self._raw_over_limit(step)}
        excesses += raw.values()
        # One fault raises several counters, and can show at both ends. Report the worst.
        excesses.sort(key=lambda each: (each.warns, each.ongoing, bool(each.pattern), each.over))
        for link, excess in {step.wiring.link_of.item(x.port): x for x in excesses}.items():
            yield _finding(step, link, excess, raw.get(excess.port, excess))

    def _raw_over_limit(self, step: Step) -> Iterator[Excess]:
        self._raw.fit(len(step.wiring))
        self._raw.forget(step.renewed)
        latest = step.readings.latest("raw_ber")
        if sample := step.readings.raw_ber.get(None):
            self._update_raw(step, sample, latest)
        if step.is_final:  # A port's last sample may have come in an earlier step.
            over = latest > step.readings.limits("raw")
            self._raw.force(which(over & (self._raw.credit > 0) & step.readings.final))
        if (ports := self._raw.active_ports).size:
            raw_limits = step.readings.limits("raw")[ports].tolist()
            for port, limit in zip(ports.tolist(), raw_limits, strict=True):
                ratio, since = float(latest[port]), float(self._raw.since[port])
                if ratio > limit * CLEAR_SHARE:
                    evidence: dict[str, object] = {"measure": "raw_ber"}
                    yield Excess(True, ratio / limit, port, ratio, limit, since, "", evidence)

    def _update_raw(self, step: Step, sample: ErrorSample, latest: Floats) -> None:
        limits = step.readings.limits("raw")
        if not (high := which(latest > limits)).size and not self._raw.held.size:
            return
        steady, rule = step.steady(sample), step.rules.every.link_errors
        self._raw.needs(rule.raw_hold, rule.samples).update(
            high[steady[high]],
            steady,
            sample.span,
            sample.at,
            lambda x: steady[x] & ~(latest[x] > limits[x] * CLEAR_SHARE),
            step.is_final,
        )


def _finding(step: Step, link: int, excess: Excess, raw: Excess) -> Finding:
    wiring = step.wiring
    receiver = wiring.ports[excess.port]
    remedies = at_port(wiring, excess.port, Verb.CLEAN_AND_RESEAT, Verb.REPLACE_CABLE)
    watch = Remedy(Verb.WATCH, remedies[0].target, "the errors pass the limit")
    if excess.is_final:
        watch = Remedy(Verb.CAPTURE_AGAIN, watch.target)
    errors = f"had {excess.counted or excess.label}: a" if excess.label else "a raw"
    what = f"{errors} BER of {excess.ratio:.1e}, against a limit of {excess.limit:.0e}"
    also = "" if raw is excess else f", and a raw BER of {raw.ratio:.1e} at {receiver}"
    return Finding(
        kind=Kind.LINK_ERRORS,
        severity=Severity.WARNING if excess.warns else Severity.INFO,
        subject=step.subject(link),
        ports=wiring.ends(link),
        began_at=excess.since,
        summary=f"{wiring.link_name(link)} has {excess.pattern or what}{also}",
        cause=f"A poor signal into {receiver}: a dirty connector, or a damaged cable or module.",
        remedies=remedies if excess.warns else (watch,),
        evidence={
            **excess.evidence,
            "receiver": str(receiver),
            "ratio": rounded(excess.ratio),
            "limit": rounded(excess.limit),
        },
        magnitude=excess.over,
        harm=TrafficEffect(
            (link,), excess.since if excess.ongoing else None, error_ratio=excess.ratio
        ),
    )
