"""Detects a raw BER that has risen above the link's own baseline."""

import math
from collections.abc import Iterator

from fabwatch.engine.detectors.ber_receivers import Drift, Receivers
from fabwatch.engine.detectors.fec_histogram import Histograms
from fabwatch.engine.step import Detector, Step
from fabwatch.model.finding import Finding, Severity, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Verb, at_port
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Doubles, Indices
from fabwatch.util.units import HOUR, duration_text, rounded


class BerDriftDetector(Detector):
    def __init__(self) -> None:
        self._lanes: dict[int | None, Receivers] = {}
        self._histograms = Histograms()

    @property
    def baseline(self) -> Doubles | None:
        """The baselines of whole ports, not of lanes, as log10."""
        return self._lanes[None].baseline.level if None in self._lanes else None

    def sync_state(self, codec: StateCodec) -> None:
        codec.parts("lanes", int | None, self._lanes, Receivers)
        self._histograms.sync_state(codec.within("histograms"))

    def erase(self, ports: Indices) -> None:
        for part in (*self._lanes.values(), self._histograms):
            part.erase(ports)

    def update(self, step: Step) -> Iterator[Finding]:
        samples = step.readings.raw_ber
        for lane in samples.keys() - self._lanes.keys():
            self._lanes[lane] = Receivers(lane)
        drifts = []
        for lane, receivers in self._lanes.items():
            receivers.update(step, samples.get(lane))
            drifts += [x for x in receivers.drifts(step) if not math.isnan(x.rise)]
        drifts.sort(key=lambda drift: drift[:2])
        self._histograms.update(step)
        found = {
            link: self._finding(step, link, drift)
            for link, drift in {step.wiring.link_of.item(x.port): x for x in drifts}.items()
        }
        for link, finding in self._histograms.findings(step).items():
            if link not in found or found[link].severity is Severity.INFO:
                found[link] = finding
        yield from found.values()

    def _finding(self, step: Step, link: int, drift: Drift) -> Finding:
        wiring, receivers, port = step.wiring, self._lanes[drift.lane], drift.port
        baseline, recurs = receivers.baseline.level.item(port), drift.recurs
        level = baseline + drift.rise
        limit = step.readings.limits("raw").item(port)
        is_full = receivers.is_full(step, port)
        trend = None if recurs or is_full else receivers.trends.get(port)
        left = trend.seconds_until(level, math.log10(limit)) if trend else None
        floored = bool(receivers.baseline.is_floored(step.rules, port))
        lane = "" if drift.lane is None else f" on lane {drift.lane}"
        summary = (
            f"{wiring.link_name(link)} has a raw BER of {'up to ' * bool(recurs)}{10**level:.1e}"
            f"{lane}, {'at least ' * floored}{10**drift.rise:,.0f} times its baseline"
        )
        if recurs:
            summary += f"; it rose {recurs.text}"
        if is_full:
            summary += "; its FEC counter has filled, so it may be worse"
        if left:
            when = " to ".join(dict.fromkeys(map(duration_text, (left.low, left.high))))
            summary += f"; if it keeps rising, it reaches the limit in {when}"
        remedies = at_port(wiring, port, Verb.CLEAN_AND_RESEAT, Verb.REPLACE_CABLE)
        if not drift.warns:
            target = remedies[0].target
            watch = Remedy(Verb.WATCH, target, "the BER rises further")
            remedies = (Remedy(Verb.CLEAR_AND_WATCH, target) if is_full else watch,)
        return Finding(
            kind=Kind.BER_DRIFT,
            severity=Severity.WARNING if drift.warns else Severity.INFO,
            subject=step.subject(link),
            ports=wiring.ends(link),
            began_at=recurs.since if recurs else float(receivers.calm_at[port]),
            summary=summary,
            cause=(
                f"The signal into {wiring.ports[port]} is getting worse:"
                " a poor connector, a damaged cable or an ageing module."
            ),
            remedies=remedies,
            evidence={
                "receiver": str(wiring.ports[port]),
                "lane": drift.lane,
                "raw_ber": rounded(10**level),
                "baseline_ber": rounded(10**baseline),
                "rise_decades": rounded(drift.rise),
                "latest_rise_decades": rounded(receivers.excess.item(port)),
                "fleet_rise_decades": rounded(receivers.fleet_rise),
                "limit": rounded(limit),
                "hours_to_limit": (left * (1 / HOUR)).to_json() if left else None,
                **self._histograms.evidence(port),
                **(recurs.evidence if recurs else {}),
            },
            magnitude=drift.rise,
            harm=TrafficEffect((link,)),
        )
