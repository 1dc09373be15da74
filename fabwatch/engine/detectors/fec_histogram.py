"""Estimates how near FEC is to its limit, from the number of wrong symbols per codeword.

Errors come in bursts, so a link can be close to losing codewords at a harmless raw BER.
"""

import numpy as np

from fabwatch.engine.common.episodes import Episodes
from fabwatch.engine.common.port_arrays import Part, PortArrays, column
from fabwatch.engine.common.statistics import Persistence
from fabwatch.engine.step import Step
from fabwatch.model.catalogue import FEC_BINS
from fabwatch.model.finding import Finding, Severity, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Verb, at_port
from fabwatch.util.arrays import NO_PORTS, Doubles, Floats, union
from fabwatch.util.units import rounded

_WRONG = np.arange(1, 16)
_UNCORRECTABLE = np.arange(16, 21)
_MIN_BINS = 3
_CLEAR_SHARE = 0.1  # Of the limit: the prediction is good only to an order of magnitude.


def predict_uncorrectable(bins: Floats) -> Doubles:
    """Predict uncorrectable codewords, by extending a line through the logs of bins 1 to 15."""
    used = bins > 0
    points = np.maximum(used.sum(axis=1), 1)
    logs = np.log10(np.where(used, bins, 1), dtype=np.float64)
    mean_wrong, mean_log = used @ _WRONG / points, logs.sum(axis=1) / points
    apart = (_WRONG - mean_wrong[:, None]) * used
    slope = np.minimum((apart * logs).sum(axis=1) / np.maximum((apart**2).sum(axis=1), 1), 0)
    beyond = mean_log[:, None] + slope[:, None] * (_UNCORRECTABLE - mean_wrong[:, None])
    return np.where(points >= _MIN_BINS, (10**beyond).sum(axis=1), 0)


class Histograms(PortArrays):
    predicted = column(np.float32, np.nan)  # Effective BER, as of the last sample with a tail.
    highest = column(np.uint8, 0)

    def __init__(self) -> None:
        super().__init__()
        self._over = Persistence()
        self._episodes = Episodes(lambda x: x.ber_drift.recurs)  # Their sizes are the highest bins.

    def parts(self) -> dict[str, Part]:
        return {"over": self._over, "episodes": self._episodes}

    def update(self, step: Step) -> None:
        sample = step.readings.errors(FEC_BINS[1])
        if not sample and not self.size:
            return
        for part in (self, self._over):
            part.fit(len(step.wiring))
            part.forget(step.renewed)
        self._episodes.expire(step.rules, step.now, step.renewed)
        if not sample:
            return
        tracks = [step.readings.sampled(name) for name in FEC_BINS[1:]]
        steady, rule = step.steady(sample), step.rules.every.histogram
        ports, over = NO_PORTS, np.zeros(self.size, np.float32)
        lowest = min(each.histogram.from_bin for each in step.rules.classes)
        for wrong, track in enumerate(tracks, 1):
            if track and wrong >= lowest:
                moved = track.moved
                counts = steady[moved] & (wrong >= step.rules.at(moved).histogram.from_bin)
                ports = union(ports, moved[counts])
        if ports.size:
            unknown = np.zeros(len(ports), np.float32)
            bins = np.column_stack([x.delta[ports] if x else unknown for x in tracks])
            self.predicted[ports] = predict_uncorrectable(bins) / sample.bits[ports]
            self.highest[ports] = ((bins > 0) * _WRONG).max(axis=1)
            limit = step.readings.limits("effective")[ports]
            over[ports] = self.predicted[ports] / limit
        self._over.needs(rule.hold, rule.samples, step.rules.every.ber_drift.clear_hold)
        self._over.update(
            ports[over[ports] > 1],
            steady,
            sample.span,
            sample.at,
            lambda x: steady[x] & (over[x] <= _CLEAR_SHARE),
        )
        self._episodes.end(lambda x: steady[x] & (over[x] <= _CLEAR_SHARE))
        for x in ports[over[ports] > 1 / _CLEAR_SHARE].tolist():
            at, span, warned = sample.at.item(x), sample.span.item(x), self._over.active.item(x)
            self._episodes.add(step.rules, x, at, span, self.highest.item(x), warned)
        self._episodes.excuse(step.down_log.disturbed_at)

    def evidence(self, port: int) -> dict[str, object]:
        if port >= self.size or not self.highest[port]:
            return {}
        predicted = rounded(float(self.predicted[port]), 1)
        return {"highest_fec_bin": int(self.highest[port]), "predicted_effective_ber": predicted}

    def findings(self, step: Step) -> dict[int, Finding]:
        """Return the findings, by link."""
        ports = [*self._episodes.recurring, *self._over.active_ports.tolist()]
        return {int(step.wiring.link_of[port]): self._finding(step, port) for port in ports}

    def _finding(self, step: Step, port: int) -> Finding:
        wiring = step.wiring
        receiver, recurs = wiring.ports[port], self._episodes.recurring.get(port)
        highest = int(recurs.peak if recurs else self.highest[port])
        return Finding(
            kind=Kind.BER_DRIFT,
            severity=Severity.WARNING,
            subject=step.subject(port),
            ports=wiring.ends(port),
            began_at=recurs.since if recurs else float(self._over.since[port]),
            summary=(
                f"{wiring.link_name(port)} has codewords with {highest} wrong symbols,"
                " of the 15 that FEC can correct" + (f", {recurs.text}" if recurs else "")
            ),
            cause=f"Errors come in bursts into {receiver}: a reflection or a bad contact.",
            remedies=at_port(wiring, port, Verb.CLEAN_AND_RESEAT),
            evidence={
                "receiver": str(receiver),
                **self.evidence(port),
                **(recurs.evidence if recurs else {}),
            },
            harm=TrafficEffect((int(wiring.link_of[port]),)),
        )
