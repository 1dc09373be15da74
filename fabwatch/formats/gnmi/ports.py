"""Turns a switch's leaves into its ports' values, modules and LLDP neighbours."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any

from fabwatch.formats.ethernet.lldp import INTERFACE_NAME
from fabwatch.formats.gnmi.components import Components
from fabwatch.formats.gnmi.messages import bare
from fabwatch.formats.gnmi.paths import CHANNEL, Leaf, best_text, is_counter
from fabwatch.formats.infiniband.ib_rates import ACTIVE, DOWN, logical_state
from fabwatch.formats.module_facts import month, version
from fabwatch.model.batch import Row
from fabwatch.model.catalogue import (
    COHERENT_PART,
    ETHERNET_NAME,
    FEC_BINS,
    GAUGES,
    CounterAlias,
    split_lane,
)
from fabwatch.model.topology import (
    Details,
    Link,
    Medium,
    Module,
    Node,
    Port,
    Role,
    Topology,
    port_from_name,
)
from fabwatch.util.hostnames import short_host

_STATES = {"up": 1.0, "true": 1.0, "1": 1.0, "0": 0.0} | dict.fromkeys(
    ("down", "false", "lower_layer_down", "not_present", "dormant", "testing"), 0.0
)
_SPEED = re.compile(r"SPEED_([0-9]{1,6})([MG])B")
_NANOSECOND = 1e-9
_MAX_GAUGE = 1e30
# Each function picks the worst lane.
_LIGHT = {"rx_power_dbm": min, "tx_power_dbm": min, "bias_ma": max}
_NO_LIGHT, _DARK = -40.0, -30.0
_MEDIA = (
    (Medium.COHERENT, re.compile(r"COHERENT|[48]00G\w*[_-]ZR")),
    (Medium.COPPER, re.compile(r"[_-]CR\d?$|DAC|_ACC")),
    (Medium.OPTICAL, re.compile(r"[_-][ADEFLSVZ]R\d{0,2}$|AOC|CWDM|PSM|(LC|SC|MPO)_CONNECTOR")),
)
_SIGNAL = ("rx_power_dbm", "raw_ber", "osnr_db")
_BLANK = ("n/a", "na", "none", "unknown")
_OPAQUE = re.compile(r"[0-9.]+|(?:[0-9a-fA-F]{2}[:.-]?){6}")


def by_port(leaves: list[Leaf]) -> dict[str, list[Leaf]]:
    """Group leaves by interface, adding to each interface those of its module."""
    ports: dict[str, list[Leaf]] = defaultdict(list)
    names = names_by_alias(leaves)
    for leaf in leaves:
        if port := leaf.meaning.port:
            ports[names.get(port, port) if leaf.meaning.is_alias else port].append(leaf)
    components = Components(leaves)
    for name, own in ports.items():
        own += components.of_port(name, own, ports)
    return ports


def names_by_alias(leaves: list[Leaf]) -> dict[str, str]:
    """SONiC's counters and LLDP call a port by its alias, such as `etp1` for `Ethernet0`."""
    return {x.text: x.meaning.port for x in leaves if x.meaning.value == "alias" and x.meaning.port}


def untied_modules(leaves: list[Leaf], ports: Mapping[str, list[Leaf]]) -> set[str]:
    """Return the components that have a signal, and belong to no interface."""
    lit = {x.meaning.part for x in leaves if x.meaning.value in _SIGNAL and _has_signal(x)}
    tied = {x.meaning.part for own in ports.values() for x in own}
    return {part for part in lit - tied if part}


def _has_signal(leaf: Leaf) -> bool:
    level = _gauge(leaf)
    return level is not None and level != 0 and level > _DARK


def modules_alone(leaves: list[Leaf]) -> dict[str, list[Leaf]]:
    """Group leaves by transceiver, for a reply that has no interfaces."""
    parts: dict[str, list[Leaf]] = defaultdict(list)
    for leaf in leaves:
        if leaf.meaning.part:
            parts[leaf.meaning.part].append(leaf)
    marks = {*_SIGNAL, "tx_power_dbm", "present", "medium"}
    return {name: own for name, own in parts.items() if marks & {x.meaning.value for x in own}}


def parse_port(port: Port, leaves: list[Leaf]) -> Row:
    row = Row(port)
    ranks: dict[str, int] = {}
    totals: dict[str, int] = {}
    for leaf in sorted(leaves, key=lambda each: each.meaning.rank):
        value, rank, scale, _, _, lane, *_ = leaf.meaning
        name = value if lane is None else f"{value}_lane{lane}"
        if is_counter(leaf):
            # A blank leaf keeps its rank, because the next choice counts something different.
            if ranks.setdefault(name, rank) == rank:
                count = _count(leaf.value, scale / _unit(name))
                known = totals.get(name, 0)
                totals[name] = -1 if count is None or known < 0 else known + count
        elif value in GAUGES and name not in row.gauges and (x := _gauge(leaf)) is not None:
            row.gauges[name] = x
    _separate_bins(totals)
    for name, total in totals.items():
        row.count(CounterAlias(name, _unit(name)), total)
    if "active" in row.gauges:  # A port in Init has trained, whatever its oper-status is.
        row.gauges["up"] = 1
    if row.gauges.get("up") == 0:
        row.gauges.pop("speed_gbps", None)
    if "tx_stall_seconds" not in ranks:
        _add_wait(row, leaves)
    if not ETHERNET_NAME.match(port.port) and any(map(_shows_ethernet, leaves)):
        row.gauges["ethernet"] = 1
    normalize_light(row.gauges)
    row.details = Details(module := module_in(leaves, row.gauges))
    if module and module.medium is Medium.COHERENT:
        _line_side(row, leaves)
    return row


def _shows_ethernet(leaf: Leaf) -> bool:
    return leaf.meaning.is_ethernet or (leaf.meaning.value == "type" and "ethernet" in leaf.text)


def _line_side(row: Row, leaves: list[Leaf]) -> None:
    """Keep the FEC counts of the switch's side from overruling a coherent line's own BER."""
    if row.gauges.get("raw_ber") and any(
        x.meaning.value == "raw_ber" and x.meaning.part for x in leaves
    ):
        row.counters = {
            name: count
            for name, count in row.counters.items()
            if not name.startswith(("corrected_", "fec_bin"))
        }


def _add_wait(row: Row, leaves: list[Leaf]) -> None:
    """Take Spectrum's `tx-wait`, in byte times, where there is no paused time."""
    waits = (_count(x.value, 1) for x in leaves if x.meaning.value == "tx_wait_bytes")
    wait, gbps = next(waits, None), row.gauges.get("speed_gbps", 0)
    if wait is not None and gbps >= 1:
        row.count(CounterAlias("tx_stall_seconds", _NANOSECOND), wait * 8 // round(gbps))


def _separate_bins(totals: dict[str, int]) -> None:
    """Undo cumulative bins. Cumulus's manual describes them so, and its commands show otherwise."""
    names = [name for name in FEC_BINS if name in totals]
    counts = [totals[name] for name in names]
    if len(counts) > 2 and counts[0] > 0 and counts == sorted(counts):
        totals |= zip(names[1:], (b - a for a, b in pairwise(counts)), strict=True)


def _unit(counter: str) -> float:
    return _NANOSECOND if counter.endswith("_seconds") else 1


def _count(value: Any, scale: float) -> int | None:
    if isinstance(value, str) and value.isascii() and value.isdecimal() and len(value) <= 20:
        value = int(value)  # JSON gives 64-bit numbers as text.
    number = _number(value)
    if number is None or not 0 <= number <= 2**64 or value == 2**64 - 1:
        return None
    return value if isinstance(value, int) and scale == 1 else round(min(number * scale, 2.0**64))


def _gauge(leaf: Leaf) -> float | None:
    value = leaf.meaning.value
    if value in ("up", "enabled"):
        return _STATES.get(bare(leaf.text).lower().replace("-", "_"))
    if value == "active":
        state = logical_state(bare(leaf.text))
        return None if state in (None, DOWN) else float(state == ACTIVE)
    if value == "speed_gbps" and (speed := _SPEED.fullmatch(bare(leaf.text))):
        return int(speed[1]) / (1000 if speed[2] == "M" else 1)
    number = _number(leaf.value)
    if number is None:
        return None
    number *= leaf.meaning.scale
    if value == "osnr_db" and number <= 0:  # It has not been measured.
        return None
    is_dark = number == -math.inf and value.endswith("_power_dbm")
    return number if is_dark or abs(number) < _MAX_GAUGE else None


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (OverflowError, TypeError, ValueError):
        return None


def normalize_light(gauges: dict[str, float]) -> None:
    """Drop unused lanes and unset limits, and give the whole port its worst lane's values."""
    lanes: dict[int | None, dict[str, str]] = {}
    for name in gauges:
        value, lane = split_lane(name)
        if value in _LIGHT:
            lanes.setdefault(lane, {})[value] = name
            gauges[name] = max(gauges[name], _NO_LIGHT)
    by_value: dict[str, list[float]] = {}
    for lane, names in lanes.items():
        light = {value: gauges[name] for value, name in names.items()}
        if _is_unused(light):
            for name in names.values():
                del gauges[name]
        elif lane is not None:
            for value, level in light.items():
                by_value.setdefault(value, []).append(level)
    gauges |= {value: _LIGHT[value](levels) for value, levels in by_value.items()}

    for way in ("rx", "tx"):
        low, high = f"{way}_power_min_dbm", f"{way}_power_max_dbm"
        if low in gauges and high in gauges and gauges[low] >= gauges[high]:
            del gauges[low], gauges[high]
    for name in ("temperature_celsius", "temperature_max_celsius"):
        if gauges.get(name) == 0:  # Copper has no sensor.
            del gauges[name]


def module_in(leaves: list[Leaf], gauges: dict[str, float]) -> Module | None:
    texts = (best_text(leaves, word) for word in ("vendor", "part", "serial"))
    vendor, part, serial = (x if x and x.lower() not in _BLANK else None for x in texts)
    firmware, made = version(best_text(leaves, "firmware")), month(best_text(leaves, "made"))
    module = Module(vendor, part, serial, _medium(leaves, gauges), firmware, made=made)
    return module if any(module) else None


def _is_unused(light: dict[str, float]) -> bool:
    powers = [level for value, level in light.items() if value != "bias_ma"]
    return light.get("bias_ma") == 0 and all(level <= _DARK or level == 0 for level in powers)


def _medium(leaves: list[Leaf], gauges: dict[str, float]) -> Medium | None:
    if best_text(leaves, "laser_frequency").strip("0."):  # Only a coherent laser is tuned.
        return Medium.COHERENT
    on_line = (x for x in leaves if x.meaning.value == "raw_ber" and x.meaning.part)
    if "osnr_db" in gauges or any(str(x.meaning.part).startswith(CHANNEL) for x in on_line):
        return Medium.COHERENT
    if COHERENT_PART.search(best_text(leaves, "part")):
        return Medium.COHERENT
    kinds = [leaf.text.upper() for leaf in leaves if leaf.meaning.value == "medium"]
    for medium, pattern in _MEDIA:
        if any(map(pattern.search, kinds)):
            return medium
    return Medium.OPTICAL if gauges.get("rx_power_dbm", _DARK) > _DARK else None


def far_end(leaves: list[Leaf], outlived: float) -> Port | None:
    """Return the far end of a port, or None unless it has exactly one neighbour.

    Not every switch reports that a neighbour has gone, so a neighbour is dropped once another has
    been heard `outlived` seconds later.
    """
    neighbours: dict[str, list[Leaf]] = defaultdict(list)
    for leaf in leaves:
        if leaf.meaning.neighbour:
            neighbours[leaf.meaning.neighbour].append(leaf)
    heard = [(max(x.heard for x in own), _end(own)) for own in neighbours.values()]
    latest = max((time for time, _ in heard), default=0)
    ends = {
        end: named for time, (end, named) in heard if all(end[:2]) and time >= latest - outlived
    }
    # An adapter's firmware can send LLDP as well as its host, but gives no system name.
    chosen = [end for end, named in ends.items() if named] or list(ends)
    return chosen[0] if len(chosen) == 1 else None


def cabling(
    switches: Collection[str], ends: Mapping[Port, Port], media: Mapping[Port, Medium]
) -> Topology:
    """Build the cabling, listing each cable once even if both ends report it."""
    # Hosts that all call themselves "localhost" are not one host.
    claims = Counter(ends.values())
    links: dict[frozenset[Port], Link] = {}
    for near, far in ends.items():
        if claims[far] == 1 and near != far and ends.get(far, near) == near:
            medium = media.get(near) or media.get(far)
            end = far if far.node in switches else port_from_name(far.node, far.port)
            links.setdefault(frozenset((near, far)), Link(near, end, medium=medium))
    nodes = {name: Node(name, Role.SWITCH) for name in switches}
    nodes |= {x.b.node: Node(x.b.node) for x in links.values() if x.b.node not in switches}
    return Topology(tuple(nodes.values()), tuple(links.values()))


def _end(leaves: list[Leaf]) -> tuple[Port, bool]:
    """Return a neighbour's port, named as the host collector would, and whether it has a name."""
    name = short_host(best_text(leaves, "peer_name"))
    port, description = best_text(leaves, "peer_port"), best_text(leaves, "peer_description")
    if _OPAQUE.fullmatch(port) and INTERFACE_NAME.fullmatch(description):
        port = description
    return Port(name or best_text(leaves, "peer_chassis").lower(), port), bool(name)
