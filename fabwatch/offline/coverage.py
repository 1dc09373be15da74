"""Which kinds of fault an input can show, on which links."""

from collections.abc import Iterable, Iterator

import numpy as np

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.coverage import NEEDS, Need, gaps
from fabwatch.engine.detectors.congestion.waits import SAMPLES
from fabwatch.engine.step import Detector, Step
from fabwatch.model.api import GapJson
from fabwatch.model.catalogue import COUNTERS, split_lane
from fabwatch.model.finding import Finding
from fabwatch.model.kinds import Kind
from fabwatch.model.rules import Rules
from fabwatch.model.rules.by_link import LinkRules
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.wiring import NO_PEER
from fabwatch.offline.verdict import DEAD_CABLE, NO_PLAN, NOT_ASKED
from fabwatch.util.arrays import Bools, grown
from fabwatch.util.units import duration_text

_SWITCHED = "their cross-connects change too often for them to be judged"


def _enough(rules: Rules, is_final: bool) -> dict[Kind, tuple[int, float]]:
    """Return the samples and the seconds that each kind needs. A counter's sample is its rise."""
    debounced = {
        Kind.DEGRADED: rules.degraded.samples,
        Kind.LINK_ERRORS: rules.link_errors.samples,
        Kind.OPTICS: rules.optics.samples,
    }
    rates = Kind.RETRAINING, Kind.REPLAYS, Kind.DISCARDS, Kind.RETRANSMITS, Kind.PARTITION
    return {
        **{need.kind: (1, 0) for need in NEEDS},
        **{kind: (1 if is_final else samples, 0) for kind, samples in debounced.items()},
        **dict.fromkeys(rates, (1, 0) if is_final else (3, rules.rates.hold)),
        Kind.PACKET_LOSS: (3, rules.rates.hold),
        Kind.BER_DRIFT: (rules.ber_drift.samples, rules.ber_drift.baseline_period),
        Kind.CONGESTION: (SAMPLES, rules.congestion.hold),
        Kind.IDLE_RAIL: (3, rules.idle_rail.hold),
        Kind.ROUTING: (3, rules.unused_link.hold),
    }


class _Samples(PortArrays):
    count = column(np.int32, 0)


class Coverage(Detector):
    """Counts each port's samples as a detector would see them. It returns no findings."""

    def __init__(self, rules: Rules, is_final: bool) -> None:
        self._is_final, self._rules = is_final, LinkRules(rules)
        self._most = self._most_samples()
        groups = (x for need in NEEDS for x in (need.values, need.at_far_end, need.in_part) if x)
        self._samples = {values: _Samples() for values in groups}
        self._met: dict[tuple[str, ...], int] = {}  # By this many ports, so no longer counted.
        self._has_cabling = self._has_plan = False
        self._steps, self._switched = 0, _Samples()

    def _most_samples(self) -> int:
        needs = (_enough(each, self._is_final) for each in self._rules.classes)
        return max(samples for each in needs for samples, _ in each.values())

    def update(self, step: Step) -> Iterable[Finding]:
        if step.rules is not self._rules:
            self._rules, self._met = step.rules, {}
            self._most = self._most_samples()
        self._has_plan = step.inputs.plan is not None
        self._has_cabling |= any(x.topology and x.topology.links for x, _ in step.batches)
        readings, self._steps = step.readings, self._steps + 1
        if step.wiring.circuit_ports:
            self._switched.fit(readings.size)
            self._switched.count[step.recabled] += 1
        counted = [(name, x.delta) for name, x in readings.counters.items() if x.sampled]
        spans = [(name, x.span) for name, x in readings.gauges.items() if x.sampled]
        sampled = [(split_lane(name)[0], x) for name, x in (*counted, *spans)]
        for values, samples in self._samples.items():
            if self._met.get(values) == readings.size:
                continue
            if own := [x for name, x in sampled if name in values]:
                samples.fit(readings.size)
                samples.count += ~np.isnan(own).all(axis=0)
                if (samples.count >= self._most).all():
                    self._met[values] = readings.size
        return ()

    def cannot_show(self, last: Snapshot, seconds: float) -> Iterator[GapJson]:
        """Yield each kind of fault that an input of that length would miss on some link."""
        wiring = last.wiring
        in_use, cabled = last.working_gbps > 0, ~wiring.inside_host

        def given(need: Need, values: tuple[str, ...]) -> Bools:
            samples, least_seconds = _enough(last.rules.every, self._is_final)[need.kind]
            count = grown(self._samples[values].count, len(wiring), 0)
            enough: Bools = (count >= samples) & (seconds >= least_seconds)
            return enough

        has_states = self._samples["active",].count.any()
        for gap in gaps(last, given, self._how):
            if not (has_states and gap["kind"] == Kind.SUBNET_MANAGER):
                yield gap
        blind: list[tuple[str, Bools, str]] = []
        switched = 2 * grown(self._switched.count, len(wiring), 0) >= self._steps
        blind += [(x, switched, _SWITCHED) for x in Kind if x.traits.basic]
        if has_states:
            blind.append((Kind.SUBNET_MANAGER, cabled & in_use, NOT_ASKED))
        if not self._has_cabling:
            blind.append((Kind.MISWIRED, cabled & in_use, "it needs discovered cabling"))
        if not self._has_plan:
            unused = cabled & ~in_use & (wiring.peer == NO_PEER)
            unused[list(last.down_links)] = False
            blind.append((DEAD_CABLE, unused, NO_PLAN))
        for kind, ports, reason in blind:
            if links := int(np.count_nonzero(ports[wiring.links])):
                yield {"kind": kind, "links": links, "reason": reason}

    def _how(self, need: Need) -> str:
        needs = (_enough(each, self._is_final)[need.kind] for each in self._rules.classes)
        samples, seconds = map(max, zip(*needs, strict=True))
        times = samples + (need.values[0] in COUNTERS)
        often = f", read {times} times or more" if times > 1 else ""
        return often + (f", over {duration_text(seconds)}" if seconds else "")
