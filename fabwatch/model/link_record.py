"""A link's hardware, as the inventory stores it for fleet statistics."""

from collections.abc import Mapping
from typing import NamedTuple

from fabwatch.model.topology import Details, Module
from fabwatch.model.wiring import Wiring


class EndRecord(NamedTuple):
    identity: str | None = None  # None for a far end that is unknown.
    node: str | None = None
    port: str | None = None
    rack: str | None = None
    role: str | None = None
    device_firmware: str | None = None  # Of the adapter or the switch.
    vendor: str | None = None
    part: str | None = None
    serial: str | None = None
    firmware: str | None = None
    made: str | None = None

    def differs_in_hardware(self, other: "EndRecord") -> bool:
        """Whether a part or its firmware is another. Learning or losing a fact is no change."""
        names = "identity", "part", "serial", "firmware", "device_firmware"
        pairs = ((getattr(self, name), getattr(other, name)) for name in names)
        return any(mine and theirs and mine != theirs for mine, theirs in pairs)


class LinkRecord(NamedTuple):
    a: EndRecord
    b: EndRecord
    tier: str
    medium: str | None
    speed_gbps: float | None  # Its full speed, so that a link that degrades stays in its group.
    length_m: float | None
    cable: str | None
    installed: float | None  # By the cable list.
    replaced: float | None = None  # When a module of it was last seen to be replaced.

    def columns(self) -> dict[str, object]:
        return dict(zip(COLUMNS, (*self.a, *self.b, *self[2:]), strict=True))


COLUMNS = (
    *(f"{side}_{name}" for side in "ab" for name in EndRecord._fields),
    *LinkRecord._fields[2:],
)


def link_record(
    wiring: Wiring, known: Mapping[int, Details], link: int, speed_gbps: float | None
) -> LinkRecord:
    ends, modules = [], []
    for end in wiring.ends(link):
        port, details = wiring.ports[end], wiring.details(end, known)
        module = details.module or Module()
        role = "host" if wiring.on_host.item(end) else "switch"
        where = port.identity, port.node, port.port, details.rack, role, details.firmware
        serial = module.serial if module.has_serial else None
        what = module.vendor, module.part, serial, module.firmware, module.made
        ends.append(EndRecord(*where, *what))
        modules.append(module)
    cable = wiring.cables.get(link)
    return LinkRecord(
        ends[0],
        ends[1] if ends[1:] else EndRecord(),
        wiring.tier(link),
        (cable and cable.medium) or next((x.medium for x in modules if x.medium), None),
        speed_gbps,
        next((x.length_m for x in modules if x.length_m), None),
        cable.cable if cable else None,
        wiring.installed(link, known),
    )
