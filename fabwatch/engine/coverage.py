"""What each kind of fault needs of the sources, and the links on which they fall short."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, reduce
from typing import Literal, NamedTuple

import numpy as np

from fabwatch.engine.detectors.error_runs import MEASURES
from fabwatch.engine.ingest.counters import GAP_INTERVALS, CounterTrack
from fabwatch.engine.ingest.gauges import GaugeTrack
from fabwatch.engine.step import Step
from fabwatch.model.api import GapJson
from fabwatch.model.catalogue import FEC_BINS, split_lane
from fabwatch.model.kinds import Kind
from fabwatch.model.rules import Rules
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Medium
from fabwatch.model.wiring import NO_PEER
from fabwatch.util.arrays import NO_PORTS, Bools, Doubles, Indices, anywhere, is_in, union, which

_RAW_BER = ("raw_ber", "corrected_bits", "corrected_codewords", *FEC_BINS[1:])
_ERRORS = (*(measure.counter for measure in MEASURES), "effective_ber", *_RAW_BER)
_TRAFFIC = ("tx_bytes", "rx_bytes")
_SIGNALS = ("rx_pause_frames", "tx_pause_frames", "ecn_marks", "cnp_sent")  # Only on Ethernet.

_GAUGE_SAMPLES = 12  # An InfiniBand fabric's states are read in every sixth sweep.
# Either end of a link shows these. For the other kinds, each end shows one direction.
_SHOWN_AT_BOTH_ENDS = Kind.LINK_DOWN, Kind.FLAP, Kind.DEGRADED, Kind.RETRAINING, Kind.SUBNET_MANAGER
_LAPSED = "stopped coming, or a counter is full"

_Links = Literal["all", "cables", "optical", "infiniband", "adapters", "trunks"]


class Need(NamedTuple):
    kind: Kind
    what: str
    values: tuple[str, ...]  # Any one of them will do, at either end of a link.
    links: _Links = "all"  # Those that can have this fault.
    at_far_end: tuple[str, ...] = ()  # The other end must give one of these as well.
    in_part: tuple[str, ...] = ()  # Without `values`, these show some of it...
    unseen: str = ""  # ...and this is what they do not.


# fmt: off
NEEDS = (
    Need(Kind.LINK_DOWN, "the ports' states", ("up",)),
    Need(Kind.FLAP, "a count of link downs", ("link_downs", "link_transitions")),
    Need(Kind.DEGRADED, "speed or lanes", ("speed_gbps", "lanes")),
    Need(Kind.LINK_ERRORS, "error counters", _ERRORS),
    Need(Kind.OPTICS, "optical power", ("rx_power_dbm", "tx_power_dbm"), "optical"),
    Need(Kind.RETRAINING, "a count of retrainings", ("link_recoveries",)),
    Need(Kind.REPLAYS, "a count of replays", ("link_replays", "rx_replays")),
    Need(
        Kind.PACKET_LOSS, "the cabling, and counts of packets or bytes at both ends",
        ("tx_packets", "tx_bytes"), "cables", at_far_end=("rx_packets", "rx_bytes"),
    ),
    Need(Kind.BER_DRIFT, "raw BER", _RAW_BER),
    Need(
        Kind.CONGESTION, "stall or wait counters, pause frames or ECN marks",
        ("tx_stall_seconds", "tx_pause_seconds"), "cables", in_part=_SIGNALS,
        unseen="with no paused time, it cannot see how long ports were paused, so no cost is"
        " measured",
    ),
    Need(Kind.DISCARDS, "counts of discards", ("tx_discards", "rx_discards"), "cables"),
    Need(
        Kind.RETRANSMITS, "the adapters' retries or timeouts",
        ("transport_retries", "transport_timeouts"), "adapters",
    ),
    Need(Kind.IDLE_RAIL, "counts of bytes", _TRAFFIC, "adapters"),
    Need(Kind.ROUTING, "the cabling, and counts of bytes", _TRAFFIC, "trunks", at_far_end=_TRAFFIC),
    Need(
        Kind.PARTITION, "InfiniBand's constraint errors",
        ("rx_constraint_errors", "tx_constraint_errors"), "infiniband",
    ),
    Need(Kind.SUBNET_MANAGER, "InfiniBand's logical states", ("active",), "infiniband"),
)
# fmt: on

_GROUPS = {x for need in NEEDS for x in (need.values, need.at_far_end, need.in_part) if x}

# Returns the ports that give any of these values well enough for a need.
Given = Callable[[Need, tuple[str, ...]], Bools]


def gaps(
    snapshot: Snapshot, given: Given, how: Callable[[Need], str], list_lapsed: bool = False
) -> Iterator[GapJson]:
    """Yield each kind that would be missed on some links. `how` says how a need must be read."""
    wiring, far = snapshot.wiring, snapshot.wiring.far
    cables, alone = ~wiring.inside_host, wiring.peer == NO_PEER
    on_host, is_ethernet = wiring.on_host | wiring.on_host[far], _ever_given(snapshot, _SIGNALS)
    applies = {
        "all": np.ones(len(wiring), np.bool_),
        "cables": cables,
        "optical": cables & ~wiring.has_medium[Medium.COPPER],
        "infiniband": cables & ~is_ethernet & ~is_ethernet[far],
        # With no cabling, a switch's ports stand in for the adapters that nothing reads.
        "adapters": cables & (on_host if on_host.any() else alone),
        "trunks": cables & ~on_host,
    }
    for need in NEEDS:
        seen = given(need, need.values)
        if need.at_far_end:
            seen = seen & given(need, need.at_far_end)[far] & ~alone
        watched = applies[need.links] & (snapshot.working_gbps > 0)
        lacking = watched & ~seen & ~seen[far]
        partly = given(need, need.in_part) if need.in_part else np.zeros_like(lacking)
        partly = lacking & (partly | partly[far])
        if links := int(np.count_nonzero((lacking & ~partly)[wiring.links])):
            reason = f"it needs {need.what}{how(need)}"
            yield {"kind": need.kind, "links": links, "reason": reason}
        if links := int(np.count_nonzero(partly[wiring.links])):
            yield {"kind": need.kind, "links": links, "reason": need.unseen, "partly": True}
        if list_lapsed and need.kind not in _SHOWN_AT_BOTH_ENDS:
            ends = snapshot.lapsed.get(need.values, far[:0])
            ends = ends[(watched & seen[far])[ends]]
            if links := len(np.unique(wiring.link_of[ends])):
                reason = f"at one end, its readings have {_LAPSED}"
                yield {"kind": need.kind, "links": links, "reason": reason, "partly": True}


def live_gaps(snapshot: Snapshot) -> list[GapJson]:
    """Return the gaps of sources that go on being read, so that one sample is enough."""

    def given(_: Need, values: tuple[str, ...]) -> Bools:
        ports = _ever_given(snapshot, values)
        ports[snapshot.lapsed.get(values, [])] = False
        return ports

    def how(need: Need) -> str:
        has_lapsed = snapshot.lapsed.keys() & (need.values, need.at_far_end, need.in_part)
        return f", and some readings have {_LAPSED}" if has_lapsed else ""

    return list(gaps(snapshot, given, how, list_lapsed=True))


def lapsed_values(step: Step, rules: Rules) -> dict[tuple[str, ...], Indices]:
    """Return, by group of values, the ports that gave some and now give none that can move."""
    readings, lapsed = step.readings, {}
    tracks: dict[str, CounterTrack | GaugeTrack] = {**readings.counters, **readings.gauges}
    groups, needed = _members(tuple(tracks))
    after = 2 * rules.bad_readings.longest_refresh  # A slow source may lose one sample.
    stopped = _stopped(step, {name: tracks[name] for name in needed}, after)
    for values, names in groups.items() if stopped else ():
        if stopped.keys().isdisjoint(names):
            continue
        ports = reduce(union, [stopped.get(name, NO_PORTS) for name in names])
        for name in names:
            if (own := stopped.get(name, NO_PORTS)) is not ports:
                ports = ports[is_in(ports, own) | (tracks[name].at[ports] == -np.inf)]
        if values == ("up",):  # A log of events is silent until something changes.
            ports = ports[readings.heard[ports] > -np.inf]
        if ports.size:
            lapsed[values] = ports
    return lapsed


@lru_cache(maxsize=8)
def _members(names: tuple[str, ...]) -> tuple[dict[tuple[str, ...], list[str]], set[str]]:
    """Return these values by group, and all those that are in a group."""
    groups = {values: [x for x in names if split_lane(x)[0] in values] for values in _GROUPS}
    return groups, set().union(*groups.values())


def _stopped(
    step: Step, tracks: Mapping[str, CounterTrack | GaugeTrack], seconds: float
) -> dict[str, Indices]:
    """Return, by value, the ports that gave it and are now overdue or full, if there are any."""
    stopped = {}
    overdue: dict[tuple[int, int], Indices] = {}  # Tracks that were read alike share their times.
    for name, track in tracks.items():
        samples = GAP_INTERVALS if isinstance(track, CounterTrack) else _GAUGE_SAMPLES
        if (ports := overdue.get(key := (id(track.at), samples))) is None:
            ports = overdue[key] = _overdue(step, track.at, samples, seconds)
        if isinstance(track, CounterTrack) and anywhere(track.saturated):
            ports = union(ports, which(track.saturated))
        if ports.size:
            stopped[name] = ports
    return stopped


def _overdue(step: Step, at: Doubles, samples: int, seconds: float) -> Indices:
    """Return the ports that were last read more than this many samples and seconds ago."""
    if not anywhere(is_old := at < step.now - seconds):
        return NO_PORTS
    if not (ports := which(is_old & (at > -np.inf))).size:
        return ports
    is_late: Bools = at[ports] < step.now - (samples * step.readings.spacing[ports]).astype(float)
    return ports[is_late]


def _ever_given(snapshot: Snapshot, values: tuple[str, ...]) -> Bools:
    given = np.zeros(len(snapshot.wiring), np.bool_)
    for columns in (snapshot.totals, snapshot.gauges):
        for name in (x for x in columns if split_lane(x)[0] in values):
            given |= ~np.isnan(columns[name])
    return given
