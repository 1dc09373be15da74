"""The data of InfiniBand management replies, one row of bytes per port."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fabwatch.formats.infiniband.ib_rates import ACTIVE, DOWN, LANES
from fabwatch.model.batch import MISSING, Counter
from fabwatch.model.subnet import Manager, ManagerState
from fabwatch.util.arrays import Bools, Bytes, Counts, Floats

SUBNET_CLASS, DIRECTED_CLASS, PERFORMANCE_CLASS = 0x01, 0x81, 0x04


class Attribute(Enum):
    """Management class, attribute id, and the bytes of its data that are needed."""

    CLASS_PORT_INFO = PERFORMANCE_CLASS, 0x01, 8
    PORT_COUNTERS = PERFORMANCE_CLASS, 0x12, 44
    PORT_COUNTERS_EXTENDED = PERFORMANCE_CLASS, 0x1D, 176
    PORT_EXTENDED_SPEEDS_COUNTERS = PERFORMANCE_CLASS, 0x1F, 152
    PORT_INFO = SUBNET_CLASS, 0x15, 64
    SM_INFO = SUBNET_CLASS, 0x20, 21


# Flags for what a device's counters support. These values are fabwatch's own.
WIDE_TRAFFIC, WIDE_ERRORS, HAS_WAIT, HAS_FEC, HAS_SUMS = 1, 2, 4, 8, 16

# For each value, in bits as libibmad gives them: its offset and width in PortCounters, and its
# offset in PortCountersExtended.
_FIELDS = {
    "symbol_errors": (32, 16, 576),
    "link_recoveries": (48, 8, 640),
    "link_downs": (56, 8, 704),
    "rx_errors": (64, 16, 768),
    "relay_errors": (96, 16, 896),
    "tx_discards": (112, 16, 960),
    "tx_constraint_errors": (128, 8, 1024),
    "rx_constraint_errors": (136, 8, 1088),
    "integrity_errors": (152, 4, 1152),
    "buffer_overruns": (156, 4, 1216),
    "vl15_dropped": (176, 16, 1280),
    "tx_bytes": (192, 32, 64),
    "rx_bytes": (224, 32, 128),
    "tx_packets": (256, 32, 192),
    "rx_packets": (288, 32, 256),
    "tx_wait_ticks": (320, 32, 1344),
}
_TRAFFIC = ("tx_bytes", "rx_bytes", "tx_packets", "rx_packets")
# The offsets and widths of the counters that are not traffic, for the replies that can stand still.
_NARROW = {
    Attribute.PORT_COUNTERS: [x[:2] for name, x in _FIELDS.items() if name not in _TRAFFIC],
    Attribute.PORT_EXTENDED_SPEEDS_COUNTERS: [(1184, 32), (1152, 32)],
}
_WORD = 4
_IS_SM = 2  # In the last byte of the capability mask.
_LINK_UP, _RECOVERING, _DISABLED = 5, 6, 3

# PortInfo gives these as bit masks.
_Masks = NDArray[np.integer[Any]]
_BASE_GBPS = {1: 2.5, 2: 5, 4: 10}
_EXTENDED_GBPS = {1: 14, 2: 25, 4: 50, 8: 100}
_XDR_GBPS = {1: 200}


def _field(data: Bytes, offset: int, size: int) -> Counts:
    return data[:, offset : offset + size].view(f">u{size}")[:, 0].astype(np.uint64)


def _bit_field(data: Bytes, offset: int, bits: int) -> Counts:
    if bits >= 8:
        return _field(data, offset // 8, bits // 8)
    return (data[:, offset // 8] >> (8 - offset % 8 - bits) & (1 << bits) - 1).astype(np.uint64)


def parse_abilities(class_port_info: Bytes) -> Bytes:
    mask, mask2 = _field(class_port_info, 2, 2), _field(class_port_info, 4, 4) >> 5
    wide = mask & 0x0600 != 0
    bits = wide * WIDE_TRAFFIC + (wide & (mask2 & 2 != 0)) * WIDE_ERRORS
    bits += (mask & 0x1000 != 0) * HAS_WAIT + (mask & 0x4000 != 0) * HAS_FEC
    return np.asarray(bits + (mask & 0x0100 != 0) * HAS_SUMS, np.uint8)


def parse_narrow(attribute: Attribute, data: Bytes) -> tuple[Counts, Counts]:
    """Return a row for each counter but those of traffic, and the value at which each is full."""
    fields = _NARROW[attribute]
    ceilings = np.array([[(1 << bits) - 1] for _, bits in fields], np.uint64)
    return np.array([_bit_field(data, *field) for field in fields]), ceilings


def parse_counters(
    abilities: Bytes, narrow: tuple[Bools, Bytes], wide: tuple[Bools, Bytes]
) -> dict[str, Counter]:
    """Decode the counters. `narrow` and `wide` each hold which ports answered, and their data.

    A missing 64-bit counter is never replaced by the narrow one, which holds a different total.
    """
    counters = {}
    for name, (offset, bits, wide_offset) in _FIELDS.items():
        is_wide = abilities & (WIDE_TRAFFIC if name in _TRAFFIC else WIDE_ERRORS) != 0
        raw = np.where(
            is_wide, _bit_field(wide[1], wide_offset, 64), _bit_field(narrow[1], offset, bits)
        )
        known = np.where(is_wide, wide[0], narrow[0])
        if name == "tx_wait_ticks":
            known &= abilities & HAS_WAIT != 0
        ceiling = np.where(is_wide, MISSING, np.uint64((1 << bits) - 1))
        scale = _WORD if name.endswith("_bytes") else 1
        counters[name] = Counter(np.where(known, raw, MISSING), scale, ceiling)
    return counters


def parse_fec(answered: Bools, data: Bytes) -> dict[str, Counter]:
    """Decode the FEC counters of PortExtendedSpeedsCounters, counting a bad symbol as one bit.

    These bytes are reserved unless RS-FEC is active, so zero corrections means unknown.
    """
    (corrected, uncorrected), _ = parse_narrow(Attribute.PORT_EXTENDED_SPEEDS_COUNTERS, data)
    active = answered & (corrected > 0)
    return {
        name: Counter(np.where(active, raw, MISSING), ceiling=2**32 - 1)
        for name, raw in (("corrected_bits", corrected), ("uncorrected_codewords", uncorrected))
    }


def parse_port_info(answered: Bools, data: Bytes) -> dict[str, Floats]:
    logical, physical = data[:, 32] & 15, data[:, 33] >> 4
    up = ((physical == _LINK_UP) | (physical == _RECOVERING)) & (logical != DOWN)
    lanes = _highest(data[:, 31], LANES)
    active = _lane_gbps(data[:, 35] >> 4, data[:, 62] >> 4, data[:, 56] >> 5 & 3)
    enabled = _lane_gbps(data[:, 35] & 15, data[:, 63] & data[:, 62] & 15, data[:, 56] & 7)
    # One lane is a fault, except on an XDR plane. Two lanes are normal on a split port, and no
    # cable has more than four.
    is_narrow = (lanes == 1) & (enabled != _XDR_GBPS[1])
    could_be = np.where(is_narrow, _highest(data[:, 30] & 0b10011, LANES), lanes)
    gauges = {
        "up": np.where(answered, up, np.nan),
        "active": np.where(answered & up, logical >= ACTIVE, np.nan),
        "enabled": np.where(answered, physical != _DISABLED, np.nan),
        "lanes": np.where(answered & up, lanes, np.nan),
        "speed_gbps": np.where(answered & up, lanes * active, np.nan),
        "max_speed_gbps": np.where(answered & up, could_be * enabled, np.nan),
    }
    return {name: values.astype(np.float32) for name, values in gauges.items()}


def parse_is_manager(data: Bytes) -> Bools:
    """Tell which ports run a subnet manager, from an adapter's or a switch's port 0 PortInfo."""
    is_manager: Bools = data[:, 23] & _IS_SM != 0
    return is_manager


def parse_master_lids(data: Bytes) -> set[int]:
    """Return the managers that configured these ports, from the same PortInfo."""
    return set(_field(data, 18, 2).tolist())


def parse_sm_info(lid: int, data: bytes) -> Manager | None:
    priority, state = divmod(data[20], 16)
    states = dict(enumerate(ManagerState))
    return (
        Manager(int.from_bytes(data[:8]), lid, priority, states[state]) if state in states else None
    )


def _lane_gbps(base: _Masks, extended: _Masks, xdr: _Masks) -> Floats:
    rates = _highest(base, _BASE_GBPS), _highest(extended, _EXTENDED_GBPS), _highest(xdr, _XDR_GBPS)
    return np.fmax(np.fmax(rates[0], rates[1]), rates[2])


def _highest(masks: _Masks, meanings: Mapping[int, float]) -> Floats:
    result = np.full(len(masks), np.nan, np.float32)
    for bit, value in sorted(meanings.items(), key=lambda item: item[1]):
        result[masks & bit != 0] = value
    return result
