"""Finds the links that really hold traffic back: full ones, and those that a host pauses."""

import numpy as np

from fabwatch.engine.detectors.congestion.traffic import BUSY, SLOWED, Measure, Traffic
from fabwatch.model.wiring import NO_PEER
from fabwatch.util.arrays import (
    NO_PORTS,
    Bools,
    Floats,
    Indices,
    anywhere,
    is_in,
    largest,
    union,
    which,
)

STANDS_OUT = 3  # Stalls within this factor of each other are alike.
FEW = 2  # More switches than this with the same trouble have one cause.

_PINNED = 0.95  # A load that only a standing queue keeps up.
_HYSTERESIS = 0.05  # A root counts as this much fuller than it is.
_PASSES_ON = 0.5  # A switch whose egress stalls this share as much is only passing the stall on.
_MANY, _MANY_SHARE = 4, 0.25  # This many of the switches have one cause, or twice as many hosts.
# A small job's trouble is widespread on this share of its links, or of its hosts.
_JOB_LINK_SHARE, _JOB_HOST_SHARE = 0.4, 0.75
_CHANGED = 0.9  # Loads in this ratio differ by more than noise.
_FULLER = 1.5  # Times the load of the next fullest egress.
_BURSTY_LOAD = 0.5  # The least that a link which is full only in bursts carries, if it marks.


def onward(traffic: Traffic, egress: Indices, feeders: Indices) -> Floats:
    """For each feeder, the worst stall among the `egress` that its packets could take next."""
    worst = np.zeros((2, traffic.unseen + 1), np.float32)
    # A packet that has turned towards the hosts never climbs again.
    for way, some in enumerate((egress, egress[traffic.climb[egress] <= 0])):
        some = some[~traffic.from_host[some]]
        np.maximum.at(worst[way], traffic.sender[some], traffic.stall[some])
    stalls: Floats = worst[(traffic.climb[feeders] < 0).astype(np.intp), traffic.receiver[feeders]]
    return stalls


def full_links(traffic: Traffic, was_root: Indices) -> tuple[Indices, Indices]:
    """Return the full links that are to blame, and those that are full along with many others."""
    load = traffic.load
    if was_root.size:
        load = load.copy()
        load[was_root] += _HYSTERESIS
    if not (full := which((load >= traffic.rule.saturated) & traffic.can_queue)).size:
        return _bursty(traffic), full
    marking = _marks_stand_out(traffic, full, load[full])
    queued = full[_holds_back(traffic, full, load[full]) | marking]
    marking = is_in(queued, full[marking])
    # A link that was full before is not what changed, if another on its switch filled up.
    was_full = traffic.load_before[queued] >= traffic.rule_at(queued).saturated
    beside_new = is_in(traffic.sender[queued], np.sort(traffic.sender[queued[~was_full]]))
    queued = queued[marking | ~(was_full & beside_new)]

    last_hops = queued[traffic.to_host[queued]]
    common = _widespread(traffic, full[traffic.to_host[full]], traffic.marks)
    trunks = _trunks(traffic, queued[~traffic.to_host[queued]], full, load)
    is_common = is_in(last_hops, common)
    roots = union(union(last_hops[~is_common], trunks[0]), _bursty(traffic))
    return roots, np.concatenate([last_hops[is_common], trunks[1]])


def paused_by_hosts(traffic: Traffic) -> Indices:
    """Return the links that their hosts hold back, unless many hosts do so alike."""
    last_hop = traffic.to_host & traffic.can_queue
    # A stall that may read low is also borne out by feeders that wait as much, and have slowed.
    worst = _worst_stall_into(traffic, which(traffic.is_slowed))
    suspect = traffic.waiting.copy()
    if (switches := which(worst[: traffic.unseen] > 0)).size:
        suspect[traffic.wiring.ports_of_all(switches)] = True
    if worst[traffic.unseen] > 0:
        suspect |= traffic.sender == traffic.unseen
    if not (some := which(last_hop & suspect)).size:
        return some
    waiting = traffic.waiting[some]
    behind = worst[traffic.sender[some]] * np.where(waiting, _PASSES_ON, SLOWED)
    explains = (behind > 0) & (traffic.stall[some] >= behind)
    explains &= traffic.measure[some] != Measure.SECONDS
    explains[some.searchsorted(_may_never_rest(traffic, some[waiting]))] = True
    common = _widespread(
        traffic, some[(waiting | explains) & ~traffic.is_frozen[some]], traffic.stall
    )
    paused = some[traffic.is_stalled[some] | explains]
    return paused[~is_in(paused, common)]


def fullest(traffic: Traffic, egress: Indices) -> int | None:
    """Return the one egress that carries far more than the others, if one does."""
    egress = egress[traffic.load[egress] > BUSY]
    if len(egress) < 2:
        return None
    second, first = egress[traffic.load[egress].argsort()[-2:]].tolist()
    return first if traffic.load[first] >= _FULLER * traffic.load[second] else None


def _may_never_rest(traffic: Traffic, last_hops: Indices) -> list[int]:
    """Return the links that a long tick would show to be always sending or waiting.

    That is only possible, so a tree must have formed behind each, and changed its traffic.
    """
    rule, ticks = traffic.rule, traffic.step.readings.counters.get("tx_wait_ticks")
    if not ticks:
        return []
    busy_for = traffic.load[last_hops] + rule.tick_uncertainty * traffic.stall[last_hops]
    last_hops = last_hops[
        (busy_for >= traffic.rule_at(last_hops).saturated) & traffic.is_new[last_hops]
    ]
    last_hops = last_hops[ticks.at[traffic.port[last_hops]] > -np.inf]
    found, waiting = [], which(traffic.waiting)
    for root in last_hops[traffic.load_before[last_hops] > BUSY].tolist():
        feeders = waiting[traffic.receiver[waiting] == traffic.sender[root]]
        feeders = feeders[traffic.stall[feeders] >= _PASSES_ON * traffic.stall[root]]
        own, kept = traffic.load[root] / traffic.load_before[root], 1 - traffic.slowdown(feeders)
        # A job's load swings on all of its links at once, so a rise must be the root's alone.
        others = np.fmax.reduce(
            traffic.load[feeders] / np.fmax(traffic.load_before[feeders], BUSY), initial=1
        )
        if len(feeders) >= FEW and min(own, kept, others / max(own, BUSY)) < _CHANGED:
            found.append(root)
    return found


def _worst_stall_into(traffic: Traffic, feeders: Indices) -> Floats:
    """Return, by node, the worst stall among these feeders of it."""
    worst = np.zeros(traffic.unseen + 1, np.float32)
    np.maximum.at(worst, traffic.receiver[feeders], traffic.stall[feeders])
    return worst


def _holds_back(traffic: Traffic, full: Indices, load: Floats) -> Bools:
    """Whether traffic waits for each of these. Weaker evidence needs a fuller link."""
    feeders = which(traffic.waiting)
    is_own = onward(traffic, feeders, feeders) < _PASSES_ON * traffic.stall[feeders]
    is_high, measure = traffic.is_high[feeders], traffic.measure[feeders]

    def behind(chosen: Bools) -> Bools:
        fed = np.zeros((2, traffic.unseen + 1), np.bool_)
        some = feeders[chosen]
        fed[(traffic.climb[some] < 0).astype(np.intp), traffic.receiver[some]] = True
        node = traffic.sender[full]
        waits: Bools = fed[0, node] | (fed[1, node] & (traffic.climb[full] <= 0))
        return waits | is_in(full, some)  # Some devices count queueing as waiting.

    is_pinned, rose = load >= _PINNED, traffic.load_before[full] < SLOWED * load
    # If many switches' feeders wait alike, a trunk that is nearly full is not the reason.
    worst = _worst_stall_into(traffic, feeders[is_own])
    own = worst[traffic.sender[full]]
    alike = np.count_nonzero(worst) - np.sort(worst[worst > 0]).searchsorted(own / _FULLER)
    is_usual = (alike >= _MANY) & ~is_pinned & ~traffic.to_host[full]
    return ~is_usual & (
        behind(is_own & traffic.is_stalled[feeders] & ~(is_high & (measure == Measure.FRAMES)))
        | (behind(is_own & (is_high | (measure != Measure.SECONDS))) & (is_pinned | rose))
        | (behind(is_high) & is_pinned)
        | (behind(measure != Measure.SECONDS) & is_pinned & rose)
    )


def _marks_stand_out(traffic: Traffic, full: Indices, load: Floats) -> Bools:
    """A healthy trunk can be nearly full, and mark whenever its flows' bursts meet."""
    rule, marks = traffic.rule_at(full), traffic.marks[full]
    is_pinned, rose = load >= _PINNED, traffic.load_before[full] < SLOWED * load
    marking: Bools = (marks >= rule.marks) & (traffic.to_host[full] | is_pinned | rose)
    if (marks >= rule.few_marks).any():
        usual = np.maximum(rule.few_marks, rule.times_usual * _usual_marks(traffic, 0.5))
        marking |= (marks >= usual) & is_pinned
    return marking


def _usual_marks(traffic: Traffic, quantile: float) -> float:
    marks = traffic.marks[(traffic.load > BUSY) & traffic.can_queue & ~np.isnan(traffic.marks)]
    return float(np.quantile(marks, quantile, method="lower")) if marks.size else 0.0


def _bursty(traffic: Traffic) -> Indices:
    """Return the links into hosts that are full only in bursts, and mark like no others."""
    if not anywhere(marks := traffic.marks >= traffic.rule.marks):
        return NO_PORTS
    busy = traffic.to_host & traffic.can_queue & (traffic.load >= _BURSTY_LOAD)
    marking = which(busy & marks & ~traffic.is_stalled)
    if not marking.size:
        return marking
    usual = traffic.rule.times_usual * _usual_marks(traffic, 0.9)
    marking = marking[traffic.marks[marking] >= usual]
    return np.setdiff1d(marking, _widespread(traffic, marking, traffic.marks))


def _widespread(traffic: Traffic, last_hops: Indices, size: Floats) -> Indices:
    """Return the links whose trouble many hosts of the same job share, at about that size."""
    if len(last_hops) < _MANY:
        return NO_PORTS
    some, every = traffic.hosts_by_job(traffic.receiver[last_hops])
    if largest(some) < _MANY:
        return NO_PORTS
    common, job = [last_hops[:0]], traffic.job_of[traffic.receiver[last_hops]]
    adapters = traffic.receiver[traffic.to_host & traffic.can_queue & (traffic.load > 0)]
    links, used = (np.bincount(x, minlength=len(some)) for x in (job, traffic.job_of[adapters]))
    covers_job = (links >= _JOB_LINK_SHARE * used) | (some >= _JOB_HOST_SHARE * every)
    covers_job &= some >= _MANY
    for each in which(covers_job | (some > np.maximum(2 * _MANY, _MANY_SHARE * every))).tolist():
        sizes = np.nan_to_num(size[last_hops[job == each]])
        common.append(last_hops[job == each][sizes <= STANDS_OUT * np.median(sizes)])
    return np.sort(np.concatenate(common))


def _trunks(
    traffic: Traffic, queued: Indices, full: Indices, load: Floats
) -> tuple[Indices, Indices]:
    """Keep one root for a switch whose uplinks are mostly full, and none if many are like it."""
    if not queued.size:
        return queued, queued
    wiring = traffic.step.wiring
    below = np.where(traffic.climb < 0, traffic.receiver, traffic.sender)
    is_trunk = traffic.can_queue & ~traffic.to_host & (wiring.peer[traffic.port] != NO_PEER)
    bundle = np.where(is_trunk, 2 * below + (traffic.climb < 0), -1) + 1
    size = 2 * traffic.unseen + 3
    working = np.bincount(bundle[~traffic.is_down], minlength=size)
    count = np.bincount(bundle[full], minlength=size)
    overflows = ((count > 1) & (2 * count > working))[bundle[queued]] & is_trunk[queued]
    single, overflowing = queued[~overflows], queued[overflows]
    roots, crowded = [], []
    for node in np.unique(below[overflowing]).tolist():
        own = overflowing[below[overflowing] == node]
        uplinks = wiring.ports_of(node)[wiring.climb[wiring.ports_of(node)] > 0]
        # Trunks that overflow because one of them is missing or slow are that link's fault.
        if (faulty := uplinks[traffic.is_faulty[uplinks]]).size:
            roots.append(faulty.item(0))
        else:
            crowded.append(own.item(load[own].argmax()))
    switches = len(np.unique(traffic.sender[single]))
    is_common = switches >= max(_MANY, _MANY_SHARE * np.count_nonzero(~wiring.is_host))
    common = [] if len(crowded) <= FEW else crowded
    common += [x for x in single.tolist() if is_common and not traffic.is_faulty[x]]
    every = np.array([*roots, *crowded, *single.tolist()], np.intp)
    return np.setdiff1d(every, np.array(common, np.intp)), np.array(common, np.intp)
