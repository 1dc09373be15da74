"""The running totals that a period's report is made from."""

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.impact.pricing import Pricing
from fabwatch.engine.step import Step
from fabwatch.model.snapshot import Tally
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Doubles, which
from fabwatch.util.units import HOUR, MINUTE


class RunningTotals(Part):
    def __init__(self) -> None:
        self.tally = Tally()
        self._seconds = 0.0  # Not yet counted.

    def sync_state(self, codec: StateCodec) -> None:
        self.tally = codec.value("tally", Tally, self.tally)

    def update(self, step: Step, pricing: Pricing, worked_on_until: Doubles) -> None:
        self._seconds += pricing.uptime.elapsed
        seconds, wiring, before = self._seconds, step.wiring, self.tally
        if seconds < MINUTE:
            return
        self._seconds = 0.0
        observed = sum(
            max(job.observed.loss, 0) * job.placed.job.gpus
            for job in pricing.jobs.values()
            if job.observed and job.loss.high and job.placed.ended > step.now
        )
        worked_on = which((worked_on_until >= step.now) & wiring.on_host)
        planned = pricing.stranded.idle_gpus(step, set(wiring.node_of[worked_on].tolist()))
        self.tally = Tally(
            before.observed_hours + observed * seconds / HOUR,
            before.planned_hours + planned * seconds / HOUR,
            before.seen_seconds + seconds * _share_seen(step),
        )


def _share_seen(step: Step) -> float:
    wiring, readings = step.wiring, step.readings
    if not wiring.links.size or readings.all_watched(step.now):
        return float(wiring.links.size > 0)
    watched = readings.is_watched(np.arange(len(wiring)), step.now)
    seen = watched | watched[wiring.far] | (readings.working_gbps == 0)
    return float(seen[wiring.links].mean())
