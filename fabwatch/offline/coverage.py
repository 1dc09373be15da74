"""Which kinds of fault an input can show, on which links."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.detectors.link_errors import MEASURES
from fabwatch.engine.step import Detector, Step
from fabwatch.model.catalogue import FEC_BINS, split_lane
from fabwatch.model.finding import Finding
from fabwatch.model.kinds import Kind
from fabwatch.model.rules import Rules
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Medium
from fabwatch.model.wiring import NO_PEER
from fabwatch.offline.verdict import DEAD_CABLE, NO_PLAN, NOT_ASKED
from fabwatch.util.arrays import Bools
from fabwatch.util.units import duration_text

_RAW_BER = ("raw_ber", "corrected_bits", *FEC_BINS[1:])
_ERRORS = (*(measure.counter for measure in MEASURES), "effective_ber", *_RAW_BER)


class _Need(NamedTuple):
    kind: Kind
    what: str
    values: tuple[str, ...]  # Any one of them will do. A counter's sample is an increment.
    samples: int = 1
    seconds: float = 0


def _needs(rules: Rules, is_final: bool) -> tuple[_Need, ...]:
    debounced = rules.degraded, rules.link_errors, rules.optics
    slow, errors, optics = (1 if is_final else rule.samples for rule in debounced)
    light = ("rx_power_dbm", "tx_power_dbm")
    drift, congestion = rules.ber_drift, rules.congestion
    return (
        _Need(Kind.LINK_DOWN, "the ports' states", ("up",)),
        _Need(Kind.FLAP, "a count of link downs", ("link_downs", "link_transitions")),
        _Need(Kind.DEGRADED, "speed or lanes", ("speed_gbps", "lanes"), slow),
        _Need(Kind.LINK_ERRORS, "error counters", _ERRORS, errors),
        _Need(Kind.OPTICS, "optical power", light, optics),
        _Need(Kind.BER_DRIFT, "raw BER", _RAW_BER, drift.samples, drift.baseline_period),
        _Need(Kind.CONGESTION, "stall or wait counters", ("tx_stall_seconds",), 1, congestion.hold),
        _Need(Kind.SUBNET_MANAGER, "InfiniBand's logical states", ("active",)),
    )


class _Samples(PortArrays):
    count = column(np.int32, 0)


class Coverage(Detector):
    """Counts each port's samples as a detector would see them. It returns no findings."""

    def __init__(self, rules: Rules, is_final: bool) -> None:
        self._samples = {need: _Samples() for need in _needs(rules, is_final)}
        self._met: set[_Need] = set()  # Met by every port, so no longer counted.
        self._has_cabling = self._has_plan = False

    def update(self, step: Step) -> Iterable[Finding]:
        self._has_plan = step.inputs.plan is not None
        self._has_cabling |= any(x.topology and x.topology.links for x, _ in step.batches)
        readings = step.readings
        counted = {name: x.delta for name, x in readings.counters.items() if x.sampled}
        spans = counted | {name: x.span for name, x in readings.gauges.items() if x.sampled}
        for need, samples in self._samples.items():
            if samples.size < readings.size:
                samples.fit(readings.size)
                self._met.discard(need)
            if need in self._met:
                continue
            if own := [x for name, x in spans.items() if split_lane(name)[0] in need.values]:
                samples.count += ~np.isnan(own).all(axis=0)
                if (samples.count >= need.samples).all():
                    self._met.add(need)
        return ()

    def cannot_show(self, last: Snapshot, seconds: float) -> Iterator[dict[str, Any]]:
        """Yield each kind of fault that an input of that length would miss on some link."""
        wiring = last.wiring
        in_use, cabled = last.working_gbps > 0, ~wiring.inside_host
        applies = {
            Kind.OPTICS: cabled & ~wiring.has_medium[Medium.COPPER],
            Kind.CONGESTION: cabled,
            Kind.SUBNET_MANAGER: cabled,
        }
        blind: list[tuple[str, Bools, str]] = []
        for need, samples in self._samples.items():
            enough = (samples.count >= need.samples) & (seconds >= need.seconds)
            lacking = ~(enough | enough[wiring.far]) & in_use & applies.get(need.kind, True)
            if need.kind is Kind.SUBNET_MANAGER and enough.any():
                blind.append((need.kind, cabled & in_use, NOT_ASKED))
            else:
                blind.append((need.kind, lacking, _reason(need)))
        if not self._has_cabling:
            blind.append((Kind.MISWIRED, cabled & in_use, "it needs discovered cabling"))
        if not self._has_plan:
            unused = cabled & ~in_use & (wiring.peer == NO_PEER)
            unused[list(last.down_links)] = False
            blind.append((DEAD_CABLE, unused, NO_PLAN))
        for kind, ports, reason in blind:
            if links := int(np.count_nonzero(ports[wiring.links])):
                yield {"kind": kind, "links": links, "reason": reason}


def _reason(need: _Need) -> str:
    is_counted = need.kind in (Kind.FLAP, Kind.LINK_ERRORS, Kind.CONGESTION)
    times = need.samples + is_counted
    often = f", read {times} times or more" if times > 1 else ""
    long = f", over {duration_text(need.seconds)}" if need.seconds else ""
    return f"it needs {need.what}{often}{long}"
