"""What each real source gives. A test holds every row to what its collector parses."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from fabwatch.model.catalogue import COUNTERS, FEC_BINS, GAUGES
from fabwatch.util.units import MINUTE


class SourceType(NamedTuple):
    rank: int
    ends: Literal["all", "hosts", "switches"]
    counters: Mapping[str, int]  # Each one's width in bits.
    gauges: tuple[str, ...]
    refresh: float = 0.0  # Seconds between new values. 0: every sweep has them.
    sees_cabling: bool = False
    sees_modules: bool = False


def _wide(*names: str) -> dict[str, int]:
    return dict.fromkeys(names, 64)


_TRAFFIC = ("tx_bytes", "rx_bytes", "tx_packets", "rx_packets")
_PORT_COUNTERS = {
    "symbol_errors": 16,
    "link_recoveries": 8,
    "link_downs": 8,
    "rx_errors": 16,
    "tx_discards": 16,
    "tx_wait_ticks": 32,
    "vl15_dropped": 16,
    "relay_errors": 16,
    "integrity_errors": 4,
    "buffer_overruns": 4,
    "rx_constraint_errors": 8,
    "tx_constraint_errors": 8,
}
_FEC = ("corrected_bits", "uncorrected_codewords")
_PAUSE_FRAMES = ("rx_pause_frames", "tx_pause_frames")
_PAUSE_TIME = ("tx_stall_seconds", "tx_pause_seconds")
_MARKS = ("ecn_marks", "cnp_sent", "cnp_handled")
_TRANSPORT = ("transport_retries", "transport_timeouts")
_ETHERNET = (*_TRAFFIC, "symbol_errors", "rx_errors", "tx_discards", "rx_discards", *_PAUSE_FRAMES)
_NVLINK_ERRORS = ("link_replays", "link_recoveries", "rx_errors")

_STATE = ("up", "enabled", "speed_gbps")
_INFINIBAND_STATE = (*_STATE, "active", "lanes")
_RATIOS = ("raw_ber", "effective_ber")
_MODULE = ("temperature_celsius", "rx_power_dbm", "tx_power_dbm", "bias_ma")

# fmt: off
SOURCE_TYPES: Mapping[str, SourceType] = {
    # No real source: it gives whatever the emulator has.
    "emulator": SourceType(
        0, "all", _wide(*COUNTERS, *FEC_BINS), tuple(GAUGES), sees_cabling=True, sees_modules=True,
    ),
    "infiniband": SourceType(
        1, "all", _wide(*_TRAFFIC, *_PORT_COUNTERS) | dict.fromkeys(_FEC, 32), _INFINIBAND_STATE,
        sees_cabling=True,
    ),
    # The same collector, on devices with neither extended error counters nor FEC counters.
    "infiniband-narrow": SourceType(
        1, "all", _wide(*_TRAFFIC) | _PORT_COUNTERS, _INFINIBAND_STATE, sees_cabling=True,
    ),
    "ufm": SourceType(
        3, "all", _wide(*_TRAFFIC, *_PORT_COUNTERS, *_FEC, *FEC_BINS, "link_replays"),
        (*_INFINIBAND_STATE, "temperature_celsius"), 5 * MINUTE, True, True,
    ),
    # At its default of two polls a second, it takes this long over 1,200 ports.
    "mlxlink": SourceType(
        4, "all", _wide(*_FEC, *FEC_BINS), ("speed_gbps", "lanes", *_MODULE), 10 * MINUTE,
        True, True,
    ),
    "sysfs": SourceType(
        2, "hosts", _wide(*_TRAFFIC, *_TRANSPORT, *_MARKS, "rx_discards") | _PORT_COUNTERS,
        _INFINIBAND_STATE,
    ),
    "ethtool": SourceType(
        0, "hosts",
        _wide(
            *_ETHERNET, *_PAUSE_TIME, *_MARKS, *_TRANSPORT, *_FEC, *FEC_BINS, "link_downs",
            "corrected_codewords", "rx_bits",
        ),
        (*_STATE, "lanes", *_MODULE), sees_cabling=True, sees_modules=True,
    ),
    # OpenConfig's paths, without any vendor's own.
    "gnmi": SourceType(
        1, "switches",
        _wide(*_ETHERNET, *_FEC, "link_transitions", "corrected_codewords", "ecn_marks"),
        (*_STATE, *_RATIOS, *_MODULE), sees_cabling=True, sees_modules=True,
    ),
    "nvlink": SourceType(
        0, "hosts",
        _wide(
            *_TRAFFIC, *_NVLINK_ERRORS, *_FEC, *FEC_BINS, "link_downs", "symbol_errors",
            "tx_discards", "integrity_errors", "buffer_overruns",
        ),
        (*_STATE, "lanes", *_RATIOS),
    ),
    # The same collector, on Hopper and earlier GPUs.
    "nvlink-hopper": SourceType(
        0, "hosts", _wide("tx_bytes", "rx_bytes") | dict.fromkeys(_NVLINK_ERRORS, 16), _STATE,
    ),
}
# fmt: on

# The values that a device or a driver tends to lack together.
FAMILIES: Mapping[str, tuple[str, ...]] = {
    "traffic": _TRAFFIC,
    "packets": ("tx_packets", "rx_packets"),
    "downs": ("link_downs", "link_transitions"),
    "state": _INFINIBAND_STATE,
    "errors": ("symbol_errors", "rx_errors"),
    "discards": ("tx_discards", "rx_discards"),
    "fec": (*_FEC, "corrected_codewords", "rx_bits", *FEC_BINS, *_RATIOS),
    "histogram": FEC_BINS,
    "optics": _MODULE,
    "stall": ("tx_wait_ticks", *_PAUSE_TIME),
    "pause_frames": _PAUSE_FRAMES,
    "ecn": _MARKS,
    "transport": _TRANSPORT,
}
