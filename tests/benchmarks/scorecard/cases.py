"""The faults that the scorecard injects, their sizes, and the readings that can show each one."""

import math
from collections.abc import Callable
from typing import NamedTuple

from fabwatch.util.units import HOUR, MINUTE
from tests.benchmarks.scorecard.setups import ETHERNET, IB, NVLINK

_ANY, _NETWORKS, _CREDITS = (IB, ETHERNET, NVLINK), (IB, ETHERNET), (IB, NVLINK)


class Case(NamedTuple):
    """One sort of fault. It is left out of the score only if none of `shown_by` is read.

    A sign is a value and where it is read: at the faulty port (`own`), at the link's other end
    (`far`), at `either`, or at `both`.
    """

    keys: Callable  # Draws the fault's keys.
    shown_by: tuple[tuple[str, str], ...]
    technologies: tuple = _ANY
    lasts: float = 45 * MINUTE  # At least.
    needs: tuple[str, ...] = ()  # Other inputs: `plan`, `cabling` or `seen_cabling`.
    anywhere: bool = True  # It may be on a trunk, or at a link's far end.
    wide: bool = False  # It would hide other faults, so it comes last in its run.


def _at(end, *names):
    return tuple((name, end) for name in names)


_STATE = _at("either", "up")
_DOWNS = _at("either", "link_downs", "link_transitions")
_SPEED = _at("either", "speed_gbps", "lanes")
_BER = _at("own", "corrected_bits", "raw_ber")
_ERRORS = _at("own", "symbol_errors", "rx_errors")
_TRAFFIC = _at("either", "tx_bytes")
_HEAT = _at("own", "temperature_celsius")
# A 32-bit PortXmitWait is full after 17 s of waiting, so it does not count.
_WAITS = ("wide_wait_ticks", "tx_stall_seconds", "rx_pause_frames")
_PAUSED = _at("own", *_WAITS) + _at("far", "tx_pause_seconds", "tx_pause_frames")
_FULL = _at("own", *_WAITS, "ecn_marks")
_INCAST = _FULL + _at("far", "ecn_marks", "cnp_sent")


def _log_uniform(draw, low, high):
    return math.exp(draw.uniform(math.log(low), math.log(high)))


def _fixed(kind, **keys):
    return lambda draw: {"kind": kind} | keys


def _rate(kind, low, high):
    return lambda draw: {"kind": kind, "rate": _log_uniform(draw, low, high)}


def _flap(**keys):
    return lambda draw: {
        "kind": "flap",
        "every": draw.uniform(1, 20) * MINUTE,
        "down_for": draw.uniform(2, 28),
        **keys,
    }


def _optics(cause):
    return lambda draw: {
        "kind": "optics",
        "cause": cause,
        "db": draw.uniform(3.5, 6),
        "over": draw.uniform(0, 20) * MINUTE,
    }


def _congestion(root):
    return lambda draw: {
        "kind": "congestion",
        "root": root,
        "stall": draw.uniform(0.2, 0.7),
        "marks": draw.uniform(0.1, 0.5),
        "job": "main",
    }


def _now_and_then(draw, period, active_for):
    return {
        "period": draw.uniform(*period) * MINUTE,
        "active_for": draw.uniform(*active_for) * MINUTE,
        "jitter": 0.2,
    }


# fmt: off
CASES = {
    "flap": Case(_flap(), _DOWNS),
    "module_flap": Case(_flap(shared_by="module"), _DOWNS, _NETWORKS),
    "link_down": Case(_fixed("link_down"), _STATE),
    "host_down": Case(_fixed("node_down"), _at("far", "up"), needs=("cabling",), anywhere=False),
    "degraded": Case(lambda x: {"kind": "degraded", "width": x.choice([0.25, 0.5])}, _SPEED),
    "always_degraded": Case(_fixed("degraded", start=0), _SPEED),
    "ber_step": Case(
        lambda x: {"kind": "ber_drift", "decades": x.uniform(1.5, 3), "over": 0}, _BER,
    ),
    "ber_ramp": Case(
        lambda x: {"kind": "ber_drift", "decades": x.uniform(4, 6), "over": x.uniform(1, 3) * HOUR},
        _BER, lasts=3 * HOUR,
    ),
    "ber_spells": Case(
        lambda x: {"kind": "ber_drift", "decades": x.uniform(2, 3), "over": 0}
        | _now_and_then(x, (6, 15), (1, 3)),
        _BER, lasts=2 * HOUR,
    ),
    "link_errors": Case(
        lambda x: {"kind": "link_errors", "ratio": _log_uniform(x, 1e-12, 1e-10)}, _ERRORS,
    ),
    "error_bursts": Case(
        lambda x: {"kind": "link_errors", "ratio": _log_uniform(x, 5e-11, 2e-10)}
        | _now_and_then(x, (20, 60), (0.2, 1)),
        _ERRORS, lasts=4 * HOUR,
    ),
    "climbing_errors": Case(
        lambda x: {"kind": "link_errors", "ratio": 1e-14}
        | {"tenfold_every": x.uniform(60, 90) * MINUTE},
        _ERRORS, lasts=4 * HOUR,
    ),
    "dirty_connector": Case(_optics("dirty_connector"), _at("own", "rx_power_dbm"), _NETWORKS),
    "damaged_fibre": Case(_optics("damaged_fibre"), _at("either", "rx_power_dbm"), _NETWORKS),
    "failing_laser": Case(
        _optics("failing_laser"), (("tx_power_dbm", "own"), ("rx_power_dbm", "far")), _NETWORKS,
    ),
    "loose_module": Case(_optics("loose_module"), _BER, _NETWORKS),
    "dead_lane": Case(_optics("dead_lane"), _SPEED, _NETWORKS),
    "overheating": Case(_optics("overheating"), _HEAT, _NETWORKS),
    "retraining": Case(
        lambda x: {"kind": "retraining", "every": x.uniform(1, 10) * MINUTE},
        _at("either", "link_recoveries"), _CREDITS,
    ),
    "replays": Case(_rate("replays", 100, 10_000), _at("own", "link_replays"), _CREDITS),
    "integrity_errors": Case(
        _rate("integrity_errors", 0.003, 0.03), _at("own", "integrity_errors"), _CREDITS,
    ),
    "buffer_overruns": Case(
        _rate("buffer_overruns", 0.003, 0.03), _at("own", "buffer_overruns"), _CREDITS,
    ),
    "queue_discards": Case(_rate("discards", 0.5, 20), _at("own", "tx_discards"), (IB,)),
    "ethernet_discards": Case(
        _rate("discards", 300, 30_000), _at("own", "tx_discards"), (ETHERNET,),
    ),
    "timeouts": Case(
        _rate("timeouts", 0.2, 5), _at("own", "transport_timeouts"), _NETWORKS, anywhere=False,
    ),
    "relay_errors": Case(_rate("relay_errors", 10, 200), _at("own", "relay_errors"), (IB,)),
    "vl15_dropped": Case(_rate("vl15_dropped", 2, 50), _at("own", "vl15_dropped"), (IB,)),
    "constraint_errors": Case(
        _rate("rx_constraint_errors", 0.1, 1), _at("own", "rx_constraint_errors"), (IB,),
    ),
    "silent_loss": Case(
        lambda x: {"kind": "silent_loss", "share": _log_uniform(x, 0.005, 0.05)},
        _at("both", "tx_packets", "tx_bytes"), _NETWORKS, needs=("cabling",),
    ),
    "idle_rail": Case(_fixed("idle_rail", job="main"), _TRAFFIC, _NETWORKS, anywhere=False),
    "unrouted": Case(_fixed("unrouted", job="main"), _TRAFFIC, _NETWORKS, needs=("cabling",)),
    "miswired": Case(
        _fixed("miswired", start=0), _STATE, _NETWORKS, needs=("plan", "seen_cabling"),
        anywhere=False,
    ),
    "incast": Case(_congestion("incast"), _INCAST, _NETWORKS, anywhere=False),
    "hash_collision": Case(_congestion("hash_collision"), _FULL, _NETWORKS, anywhere=False),
    "slow_receiver": Case(_congestion("slow_receiver"), _PAUSED, _NETWORKS, anywhere=False),
    "pause_storm": Case(_congestion("pause_storm"), _PAUSED, _NETWORKS, anywhere=False),
    "two_incasts": Case(_congestion("incast"), _INCAST, _NETWORKS, anywhere=False),
    "board_flap": Case(_flap(shared_by="board"), _DOWNS, wide=True),
    "switch_down": Case(_fixed("node_down", shared_by="switch"), _at("far", "up"), wide=True),
    "rack_power": Case(
        _fixed("node_down", shared_by="rack"), _at("far", "up"), needs=("cabling",),
        anywhere=False, wide=True,
    ),
    "hosts_down": Case(
        _fixed("node_down", hosts=8, job="main"), _at("far", "up"), needs=("cabling",),
        anywhere=False, wide=True,
    ),
    "room_cooling": Case(
        lambda x: _optics("overheating")(x) | {"shared_by": "room", "celsius": x.uniform(26, 35)},
        _HEAT, _NETWORKS, wide=True,
    ),
    "fabric_down": Case(_fixed("link_down", shared_by="fabric"), _STATE, wide=True),
}
# fmt: on
