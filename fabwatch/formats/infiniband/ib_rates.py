"""InfiniBand's speeds, as the nominal Gb/s of one lane."""

LANE_GBPS = {
    "SDR": 2.5,
    "DDR": 5.0,
    "QDR": 10.0,
    "FDR10": 10.0,
    "FDR": 14.0,
    "EDR": 25.0,
    "HDR": 50.0,
    "NDR": 100.0,
    "XDR": 200.0,
}

# By the bit that stands for the width in PortInfo.
LANES = {1: 1, 16: 2, 2: 4, 4: 8, 8: 12}

_DISABLED = "disabled"
_LINKED = ("linkup", "linkerrorrecovery")


def nominal(signalling_gbps: float) -> float:
    """The lane rate that people quote for one that the tools print: 50 for 53.125."""
    return min(LANE_GBPS.values(), key=lambda rate: abs(rate - signalling_gbps))


def state_gauges(physical_state: str) -> dict[str, float]:
    """From the physical state: a link that only awaits the subnet manager has no fault."""
    state = physical_state.strip().lower()
    return {"up": float(state in _LINKED), "enabled": float(state != _DISABLED)}


def rate_gauges(lanes: int | None, lane_gbps: float | None) -> dict[str, float]:
    """Those that are known, for a link that is up."""
    if not lanes:
        return {}
    return {"lanes": float(lanes)} | ({"speed_gbps": lanes * lane_gbps} if lane_gbps else {})
