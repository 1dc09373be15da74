"""Finds the planes of XDR cables.

Each of a cable's four lanes is a link of its own, called a plane. An adapter shows the planes as
ports 1 to 4. A Q3400 switch has a chip for each plane, and a Q3200 has all four on one chip.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fabwatch.formats.infiniband.ibnetdiscover import Discovery, End
from fabwatch.formats.infiniband.panel import QUANTUM_3, shows_split

PLANES = 4

_CHIP = re.compile(r"MF\d+;([^:]+):Q34\d\d[^/]*/U([1-4])")
ONE_CHIP = re.compile(r"MF\d+;[^:]+:Q32\d\d[^/]*/U\d")
_ADAPTER = re.compile(r"\b(mlx5_\d|HCA-\d|ibp?\d|ConnectX)")
_DATA_PORTS = 144  # The ports above these are for management.

_Slots = tuple[End | None, ...]  # By plane.


class Plane(NamedTuple):
    port: End  # The end that stands for the whole port.
    slot: int  # From 0.
    of: int  # How many planes the port should have.
    is_crossed: bool = False  # It leads to another port than the other planes do.


def plane_of_chip(description: str) -> int | None:
    """Return a switch chip's plane, from 1. It is also the port number at an adapter."""
    chip = _CHIP.fullmatch(description.strip())
    return int(chip[2]) if chip else None


def switch_chips(found: Discovery) -> dict[int, list[int | None]]:
    """For each chip of a switch with one chip a plane, return that switch's GUIDs by plane."""
    places: dict[int, tuple[object, int]] = {}
    systems: dict[int, list[int]] = {}
    for guid, device in found.devices.items():
        if chip := _CHIP.fullmatch(device.description.strip()):
            places[guid] = chip[1], int(chip[2]) - 1
        elif device.device_id == QUANTUM_3 and device.system_guid:
            systems.setdefault(device.system_guid, []).append(guid)
    for system, guids in systems.items():
        if len(guids) == PLANES:
            places |= {guid: (system, slot) for slot, guid in enumerate(sorted(guids))}
    shared = {name for (name, _), uses in Counter(places.values()).items() if uses > 1}
    switches: dict[object, list[int | None]] = {}
    chips = {}
    for guid, (name, slot) in places.items():
        # Switches with one name are told apart by their chips' GUIDs, which are consecutive.
        key = (name, guid - slot) if name in shared else name
        chips[guid] = switches.setdefault(key, [None] * PLANES)
        chips[guid][slot] = guid
    _add_by_wiring(found, chips)
    return chips


def _add_by_wiring(found: Discovery, chips: dict[int, list[int | None]]) -> None:
    """Find the chips that nothing describes: four planes lead to one port number on four chips."""
    adapters = (x for x, y in found.devices.items() if not y.is_switch and (x, 4) in found.cables)
    ports = [[(guid, slot + 1) for slot in range(PLANES)] for guid in adapters]
    for ends in ports:
        far = [found.cables[end].far for end in ends if end in found.cables]
        guids = list(dict.fromkeys(guid for guid, number in far if number == far[0][1]))
        is_new = chips.keys().isdisjoint(guids) and all(found.devices[x].is_switch for x in guids)
        if len(guids) == PLANES and is_new:
            chips |= {guid: [*guids] for guid in guids}
            ports += ([(x, number) for x in guids] for number in range(1, _DATA_PORTS + 1))


def internal_ends(found: Discovery, chips: Mapping[int, list[int | None]]) -> set[End]:
    """Return the ends of the management links between one switch's chips, which are no cables."""
    return {
        end
        for end, cable in (found.cables.items() if chips else ())
        if end[0] != cable.far[0] and cable.far[0] in chips.get(end[0], ())
    }


def correct_adapters(found: Discovery, ends: Iterable[End]) -> None:
    """Mark as adapters the devices that were taken for switches because of a port 3 or 4."""
    highest = dict(sorted((*ends, *found.cables)))
    chips = switch_chips(found)
    on_planes = {x.far[0] for end, x in found.cables.items() if end[0] in chips}
    for guid, number in highest.items():
        device = found.devices.get(guid)
        if (
            device
            and device.is_switch
            and 0 < number <= PLANES >= device.ports
            and not device.description.startswith("MF")
            and (guid in on_planes or _ADAPTER.search(device.description))
        ):
            found.devices[guid] = device._replace(is_switch=False)
            if lid := found.lids.pop((guid, 0), 0):
                found.lids |= {(guid, n): lid for n in range(1, number + 1)}


def find_planes(found: Discovery, uncabled: Iterable[End] = ()) -> dict[End, Plane]:
    """Return every plane of the multi-plane ports, including the planes that are not listed."""
    chips = switch_chips(found)
    one_chip = {x for x, y in found.devices.items() if ONE_CHIP.fullmatch(y.description.strip())}
    internal = internal_ends(found, chips)

    def slots_of(end: End) -> _Slots:
        guid, number = end
        if guid in chips:
            return tuple(None if each is None else (each, number) for each in chips[guid])
        device, cable = found.devices[guid], found.cables.get(end)
        if device.is_switch:
            is_plane = guid in one_chip and 0 < number <= _DATA_PORTS
        elif cable:
            is_plane = cable.far[0] in chips or cable.far[0] in one_chip
        else:
            is_plane = number > 2 or bool(number == 2 and chips and "mlx5" in device.description)
        first = number - (number - 1) % PLANES
        return tuple((guid, first + slot) for slot in range(PLANES)) if is_plane else ()

    planes: dict[End, Plane] = {}
    candidates = [*found.cables] if chips or one_chip else []
    candidates += (end for end in uncabled if end not in found.cables)
    for slots in filter(None, dict.fromkeys(map(slots_of, candidates))):
        ends = [end for end in slots if end and end not in internal]
        cables: dict[object, list[End]] = {}
        for end in ends:
            if cable := found.cables.get(end):
                cables.setdefault(slots_of(cable.far) or cable.far, []).append(end)
        most = max(cables.values(), key=len, default=[])
        crossed: set[End] = set()
        if len(cables) > 1 and len(most) > PLANES // 2:  # No split leaves three planes together.
            groups, crossed = [(ends, PLANES)], set(ends) - set(most)
        elif len(cables) > 1:  # A split port.
            groups = [(each, len(each)) for each in cables.values()]
        else:
            cabled = next(iter(cables.values()), [])
            is_plain = not ends or (ends[0][0] in one_chip and len(cabled) < 2)
            groups = [] if is_plain else [(ends, _expected(found, ends[0], cabled))]
        for group, count in groups:
            planes |= {x: Plane(group[0], slots.index(x), count, x in crossed) for x in group}
    return planes


def _expected(found: Discovery, port: End, cabled: list[End]) -> int:
    if not cabled:
        return PLANES if 0 < port[1] <= _DATA_PORTS else 1
    cable = found.cables[cabled[0]]
    for end in (cabled[0], cable.far):
        device = found.devices[end[0]]
        if end[1] > _DATA_PORTS or (cable.lanes or 1) > 1:
            return len(cabled)
        if not device.is_switch and 0 < device.ports < PLANES:
            return device.ports
        if device.is_switch and shows_split(found.labels.get(end, "")):
            return PLANES // 2
    return PLANES
