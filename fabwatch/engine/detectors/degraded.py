"""A link that runs narrower or slower than it should."""

from collections.abc import Iterator

import numpy as np

from fabwatch.engine.port_arrays import PortArrays, column
from fabwatch.engine.step import Step
from fabwatch.model.arrays import Bools, Floats
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Finding, Harm, Kind, Severity
from fabwatch.model.rules import Rules
from fabwatch.model.units import plural, rounded

# One speed has several spellings (400 or 425; 54.5 or 56), and no real step down is this small.
SAME_SPEED = 0.9


class DegradedDetector(PortArrays):
    best_gbps = column(np.float32, np.nan)
    best_lanes = column(np.float32, np.nan)
    remaining = column(np.float32, 1)
    samples = column(np.int32, 0)
    since = column(np.float64, np.nan)

    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self._needed = rules.degraded.samples

    def update(self, step: Step) -> Iterator[Finding]:
        self.fit(len(step.wiring))
        self.forget(step.recabled)
        tracks = map(step.readings.gauges.get, ("speed_gbps", "lanes"))
        if sampled := [track for track in tracks if track and track.sampled]:
            self._compare(step, np.logical_or.reduce([track.fresh for track in sampled]))
        ports = np.flatnonzero(self.samples >= self._needed)
        up = step.readings.latest("up")
        worst_first = ports[np.argsort(self.remaining[ports], kind="stable")].tolist()
        for link, port in {int(step.wiring.link_of[p]): p for p in reversed(worst_first)}.items():
            if up[port] != 0 and link not in step.ledger.state.down:
                yield self._finding(step, link, port)

    def _compare(self, step: Step, fresh: Bools) -> None:
        speed, lanes = step.readings.latest("speed_gbps"), step.readings.latest("lanes")
        # The same speed on fewer, faster lanes is no loss.
        faster = speed > self.best_gbps / SAME_SPEED
        self.best_lanes = np.where(faster, lanes, np.fmax(self.best_lanes, lanes))
        self.best_gbps = np.fmax(self.best_gbps, speed)
        by_speed = speed / self._expected_gbps(step)
        meets_plan = speed >= step.wiring.planned_gbps * SAME_SPEED
        by_lanes = lanes / self.best_lanes
        by_lanes[meets_plan & (speed < self.best_gbps * SAME_SPEED)] = 1  # Split on purpose.
        self.remaining = np.fmin(by_speed, by_lanes)
        short = self.remaining < SAME_SPEED
        self.since[short & (self.samples == 0)] = step.now
        self.samples = np.where(short, self.samples + fresh, 0)
        # An end that is polled less often must not hold the finding after the other has recovered.
        self.samples[~fresh & (fresh & ~short)[step.wiring.far]] = 0

    def _expected_gbps(self, step: Step) -> Floats:
        far, planned = step.wiring.far, step.wiring.planned_gbps
        allowed = step.readings.latest("max_speed_gbps")
        both_allow = np.where(step.wiring.peer >= 0, np.minimum(allowed, allowed[far]), np.nan)
        seen = np.fmax(self.best_gbps, self.best_gbps[far])
        return np.where(np.isnan(planned), np.fmax(seen, both_allow), planned)

    def _finding(self, step: Step, link: int, port: int) -> Finding:
        wiring, readings = step.wiring, step.readings
        remaining = float(self.remaining[port])
        speed, lanes = (float(readings.latest(name)[port]) for name in ("speed_gbps", "lanes"))
        expected = speed / remaining
        summary = f"{wiring.link_name(link)} runs at {remaining:.0%} of its speed"
        if not np.isnan(speed):
            summary = f"{wiring.link_name(link)} runs at {speed:g} of {expected:.0f} Gb/s"
        narrow = lanes < self.best_lanes[port]
        if narrow:
            summary += f", on {lanes:g} of {plural(int(self.best_lanes[port]), 'lane')}"
        cause = "It trained below its rate: a poor signal, the wrong cable, or a port setting."
        ends = " and ".join(wiring.place(end) for end in wiring.ends(link))
        since = float(self.since[port])
        return Finding(
            kind=Kind.DEGRADED,
            severity=Severity.WARNING,
            subject=step.subject(link),
            ports=wiring.ends(link),
            began_at=since,
            summary=summary,
            cause="Lanes failed to train: a damaged or badly seated cable." if narrow else cause,
            action=f"Reseat {wiring.cable_name(link)} at {ends}; replace it if it stays slow.",
            evidence={
                "speed_gbps": rounded(speed),
                "expected_gbps": rounded(expected),
                "lanes": rounded(lanes),
                "most_lanes_seen": rounded(float(self.best_lanes[port])),
            },
            magnitude=1 - remaining,
            harm=Harm((link,), since, capacity_lost=Range.exactly(1 - remaining)),
        )
