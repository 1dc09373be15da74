"""The ways in which a fabric is read: its real sources, and how each of those goes wrong."""

from typing import NamedTuple

from fabwatch.emulator.fabric import Technology
from fabwatch.util.units import HOUR, MINUTE

IB, ETHERNET, NVLINK = Technology.INFINIBAND, Technology.ETHERNET, Technology.NVLINK

# The fabrics of faulty runs, the smallest first.
FABRICS = {
    IB: ("small", "two-sites", "dragonfly", "hosts=32,rails=4,radix=8,levels=3", "hosts=48"),
    ETHERNET: (
        "hosts=16,rails=4,radix=16,ethernet=1",
        "hosts=32,rails=2,radix=16,ethernet=1",
        "hosts=32,rails=4,radix=8,levels=3,ethernet=1",
        "roce",
    ),
    NVLINK: ("nvl72",),
}
# Healthy link-days are cheapest on large fabrics.
LARGE_FABRICS = {
    IB: ("hosts=256", "hosts=256,radix=32,levels=3", "default"),
    ETHERNET: ("hosts=256,ethernet=1", "hosts=256,radix=32,levels=3,ethernet=1"),
    NVLINK: ("nvl72",),
}


class Setup(NamedTuple):
    technology: Technology
    sources: tuple[str, ...]
    may_lack: tuple[str, ...] = ()  # Families of counters. One run in four lacks one of them.


SETUPS = {
    "infiniband": Setup(IB, ("infiniband",), ("fec", "stall")),
    "infiniband-narrow": Setup(IB, ("infiniband-narrow",), ("packets", "stall")),
    "infiniband+mlxlink": Setup(IB, ("infiniband", "mlxlink"), ("histogram",)),
    "infiniband+sysfs": Setup(IB, ("infiniband", "sysfs"), ("fec",)),
    "ufm": Setup(IB, ("ufm",), ("fec", "histogram", "optics")),
    "sysfs": Setup(IB, ("sysfs",), ("transport",)),
    "ethtool": Setup(ETHERNET, ("ethtool",), ("stall", "optics", "fec")),
    "gnmi": Setup(ETHERNET, ("gnmi",), ("ecn", "optics", "fec")),
    "gnmi+ethtool": Setup(ETHERNET, ("gnmi", "ethtool"), ("stall", "ecn", "transport")),
    "nvlink": Setup(NVLINK, ("nvlink",), ("histogram",)),
    "nvlink-hopper": Setup(NVLINK, ("nvlink-hopper",), ("traffic",)),
}


class Habits(NamedTuple):
    lies: tuple[str, ...]
    sweep: float = 0  # How long reading every port can take, under one timestamp.
    may_be_stale: bool = False  # In half of its runs, it gives old values under new timestamps.


_MAD = Habits(("zeros", "all_ones", "torn_value", "too_high"), sweep=3)
_AGENT = ("zeros", "all_ones", "repeat", "wrong_clock", "two_agents")
_MODULE = ("false_heat", "false_dark")
# No public figures say how often a source lies, or in which ways. These are assumptions.
HABITS = {
    "infiniband": _MAD,
    "infiniband-narrow": _MAD,
    "ufm": Habits(
        ("zeros", "all_ones", "too_high", "repeat", "old_reading", "torn_sweep", "false_heat"),
        sweep=30,
        may_be_stale=True,
    ),
    "mlxlink": Habits(("zeros", *_MODULE)),
    "sysfs": Habits((*_AGENT, "torn_value", "too_high"), sweep=1),
    "ethtool": Habits((*_AGENT, "torn_value", *_MODULE), sweep=1),
    "gnmi": Habits(
        ("zeros", "all_ones", "torn_value", "repeat", "old_reading", "wrong_clock", *_MODULE),
        sweep=2,
    ),
    "nvlink": Habits((*_AGENT, "too_high"), sweep=1),
    "nvlink-hopper": Habits(_AGENT, sweep=1),
}
_LIES_EVERY = 12 * HOUR  # Each of a source's ways.


def draw_sources(draw, setup, seconds):
    """Return a scenario's `source` and `source_fault` tables."""
    without = [draw.choice(setup.may_lack)] if draw.random() < 0.25 else []
    sources, lies = [], []
    for name in setup.sources:
        habits = HABITS[name]
        stale = habits.may_be_stale and draw.random() < 0.5
        sweep = habits.sweep * (draw.random() < 0.5)
        sources.append({"type": name, "stale": stale, "sweep": sweep, "without": without})
        for kind in habits.lies:
            start = draw.uniform(0, min(seconds, _LIES_EVERY))
            when = {"kind": kind, "source": name, "start": start, "every": _LIES_EVERY}
            lies.append(when | _size(draw, kind))
    return {"source": sources, "source_fault": lies}


def _size(draw, kind):
    match kind:
        case "zeros" | "repeat":
            return {"samples": draw.randint(1, 2), "scope": draw.choice(["port", "node", "all"])}
        case "all_ones":
            return {"bits": draw.choice([16, 32, 64]), "scope": draw.choice(["port", "node"])}
        case "too_high":
            counter = draw.choice(["link_downs", "symbol_errors", "link_recoveries"])
            return {"counter": counter, "by": draw.randint(3, 200)}
        case "torn_value":
            return {"counter": draw.choice(["tx_bytes", "rx_packets", "symbol_errors"])}
        case "old_reading":
            return {"age": draw.uniform(1, 10) * MINUTE}
        case "false_heat" | "false_dark" | "two_agents":
            return {"duration": draw.uniform(1, 30) * MINUTE}
        case "wrong_clock":
            seconds = draw.choice([-HOUR, -90, -5, 5, 90, HOUR])
            return {"seconds": seconds, "duration": draw.uniform(1, 60) * MINUTE}
    return {}
