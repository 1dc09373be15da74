"""Works out a host's physical ports from its RDMA devices.

The kernel lists more ports than a host has cables: virtual functions and their representors, the
planes of an XDR port, and the ports that manage a board's NVSwitches.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fabwatch.formats.ethernet.ethtool import is_representor, parse_interface
from fabwatch.formats.infiniband.sysfs import (
    COUNTER_FILES,
    GID,
    NETDEV,
    Device,
    is_infiniband,
    parse_guid,
    parse_lid,
    parse_port,
)
from fabwatch.formats.module_facts import version
from fabwatch.model.address_table import MULTICAST_LIDS, Address, AddressType, host_addresses
from fabwatch.model.batch import Row
from fabwatch.model.topology import Details, Port, PortType, adapter_port_name
from fabwatch.util.units import list_some

SMI = re.compile(r"smi\d*")  # Such a device's ports are the planes of another device's port.
_VIRTUAL_FUNCTION = re.compile(r"MT(4100|411[468]|412[0246]|41683)")  # By PCI device ID.
_REPRESENTOR_NAME = re.compile(r"pf\d+(vf|sf|hpf)|rep|(_|\dr)\d+$")
_MLX5_PLACEHOLDER_GBPS = 40  # Its rate for an Ethernet mode that it does not know.
# An HGX B200 or B300 board manages its NVSwitches through one ConnectX-7 with four slow functions.
_BRIDGE_TYPE, _BRIDGE_FUNCTIONS, _BRIDGE_GBPS = "MT4129", 4, 100
# One event can count on every plane, so these are not added up.
_SHARED_BY_PLANES = ("link_downs", "tx_wait_ticks")
_TRAFFIC = ("tx_bytes", "rx_bytes", "tx_packets", "rx_packets")


@dataclass(slots=True)
class HostPorts:
    rows: list[Row] = field(default_factory=list)  # One for each physical port.
    other_rows: list[Row] = field(default_factory=list)  # Virtual functions and management ports.
    port_guids: dict[Port, int] = field(default_factory=dict)
    lids: dict[Port, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    taken_at: float | None = None


def host_ports(host: str, devices: Sequence[Device], seen: Collection[str] = ()) -> HostPorts:
    """Return the ports of these devices. The ports named in `seen` are known to be physical."""
    found, devices = HostPorts(), [x for x in devices if x.ports]
    adapters = [x for x in devices if not SMI.fullmatch(x.name)]
    planes = {}
    for smi in (x for x in devices if SMI.fullmatch(x.name)):
        if parent := _parent(smi, adapters):
            planes[parent.name] = smi
        else:  # Its planes are still one link.
            adapters.append(Device(smi.name, smi.files, {1: _first_plane_up(smi)}))
            planes[smi.name] = smi
            found.warnings.append(f"{smi.name} has the planes of an adapter that is not named")
    others = _not_cabled(adapters)
    left_out = defaultdict[str, list[str]](list)
    addresses: dict[str, tuple[int | None, int | None]] = {}  # Each port's own GUID, and its LID.
    for device in adapters:
        numbers = physical_numbers(device, seen)
        for number, files in device.ports.items():
            name = adapter_port_name(device.name, number)
            if number not in numbers:
                left_out["representors and unused ports"].append(name)
                continue
            guid = parse_guid(files.get(GID, "")) if is_infiniband(files) else None
            addresses[name] = guid, parse_lid(files.get("lid", ""))
            row = _read_port(host, device, number, device.guid or guid)
            row.addresses = _addresses(device, number, *addresses[name])
            if smi_device := planes.get(device.name):
                _add_planes(row, [parse_port(row.port, x) for x in smi_device.ports.values()])
            if reason := others.get(device.name):
                left_out[reason].append(name)
            (found.other_rows if reason else found.rows).append(row)
        for leg in device.bond_legs:
            port = Port(host, leg, type=PortType.ADAPTER)
            found.rows.append(parse_interface(port, {}, device.interfaces.get(leg, {})))
    _drop_shared_guids(found)
    for port in (row.port for row in found.rows):
        guid, lid = addresses.get(port.port, (None, None))
        found.port_guids |= {port: guid} if guid and port.guid else {}
        found.lids |= {port: lid} if lid else {}
    found.warnings += [f"left out {what}: {list_some(names)}" for what, names in left_out.items()]
    return found


def physical_numbers(device: Device, seen: Collection[str] = ()) -> list[int]:
    """Return the ports that have a cable. In switchdev mode, each function gets a port too."""
    numbers = list(device.ports)
    if len(numbers) == 1 or any(
        "link_layer" in x and is_infiniband(x) for x in device.ports.values()
    ):
        return numbers
    representors = {number for number in numbers if _is_representor(device, number)}
    is_switchdev = representors or any(map(is_representor, device.interfaces.values()))
    if not is_switchdev and len(numbers) == 2:  # A card with two cages.
        return numbers
    numbers = [x for x in numbers if x not in representors] or numbers
    uplinks = [
        x
        for x in numbers
        if device.ports[x].get(NETDEV, "").strip()
        or parse_guid(device.ports[x].get(GID, ""))
        or adapter_port_name(device.name, x) in seen
    ]
    return uplinks or (numbers[:1] if is_switchdev else numbers)


def unread_drivers(
    rows: Sequence[Row], listed: Mapping[str, Collection[str]], drivers: Mapping[str, str]
) -> list[str]:
    """Warn of the devices that list `hw_counters`, and give fabwatch nothing but their traffic."""
    unknown = {}
    for row in rows:
        device = row.port.port.partition("/")[0]
        has_unknown = any(f"hw_counters/{x}" not in COUNTER_FILES for x in listed.get(device, ()))
        if has_unknown and row.counters.keys() <= {*_TRAFFIC, "link_downs"}:
            unknown[device] = drivers.get(device, "")
    return [unknown_drivers_warning(unknown)] if unknown else []


def unknown_drivers_warning(drivers: Mapping[str, str]) -> str:
    """Name the ports, and their drivers where known, that give no counter that fabwatch reads."""
    named = [f"{port} ({driver})" if driver else port for port, driver in drivers.items()]
    return f"no error counter is known for the driver of {list_some(named)}" if named else ""


def _addresses(device: Device, number: int, guid: int | None, lid: int | None) -> list[Address]:
    files = device.ports[number]
    # Another source may have named the port differently, as "HCA-1".
    names = [adapter_port_name(device.name, number), files.get(NETDEV, "").strip()]
    names += (name for name, port in device.ipoib.items() if port == number)
    if is_infiniband(files):
        lmc = (parse_lid(files.get("lid_mask_count", "")) or 0) % 8
        own = Address(AddressType.GUID, guid or 0), Address(AddressType.LID, lid or 0, lmc)
        known = own if (lid or 0) < MULTICAST_LIDS else own[:1]
        return [
            *host_addresses(device.address, filter(None, names)),
            *(x for x in known if x.value),
        ]
    gids = (text for path, text in files.items() if path.startswith("gids/"))
    return host_addresses(device.address, filter(None, names), gids)


def _is_representor(device: Device, number: int) -> bool:
    if any(path.startswith("hw_counters/vport_") for path in device.ports[number]):
        return True
    interface = device.ports[number].get(NETDEV, "").strip()
    if "phys_port_name" in (files := device.interfaces.get(interface, {})):
        return is_representor(files)
    return bool(_REPRESENTOR_NAME.search(interface))


def _parent(smi: Device, adapters: Sequence[Device]) -> Device | None:
    """Find the adapter whose planes these are. The numbers in their names are unrelated."""

    def addresses(device: Device) -> list[set[object]]:
        ports = device.ports.values()
        guids = {parse_guid(x.get(GID, "")) for x in ports}
        return [
            {device.guid},
            {device.address},
            {*guids},
            {parse_lid(x.get("lid", "")) for x in ports},
        ]

    fitting = [x for x in adapters if not _is_virtual(x) and is_infiniband(x.ports.get(1, {}))]
    for index, own in enumerate(addresses(smi)):
        if len(same := [x for x in fitting if any(own & addresses(x)[index])]) == 1:
            return same[0]
    return fitting[0] if len(fitting) == 1 and not (smi.guid and fitting[0].guid) else None


def _first_plane_up(smi: Device) -> dict[str, str]:
    """Return the state of a port that is known only by its planes."""
    files = max(smi.ports.values(), key=lambda x: "ACTIVE" in x.get("state", "").upper())
    return {name: text for name, text in files.items() if "counters" not in name and name != "rate"}


def _is_virtual(device: Device) -> bool:
    return device.is_virtual or bool(_VIRTUAL_FUNCTION.fullmatch(_type(device)))


def _type(device: Device) -> str:
    return device.files.get("hca_type", "").strip()


def _not_cabled(devices: Sequence[Device]) -> dict[str, str]:
    """Say what each device with no cable of its own is."""
    cards, found = defaultdict[object, list[Device]](list), {}
    images = {x.name: parse_guid(x.files.get("sys_image_guid", "")) for x in devices}
    physical = {images[x.name] for x in devices if not _is_virtual(x)} - {None}
    for device in devices:
        # In a virtual machine, a virtual function is the port: its card is not there.
        if device.is_virtual or (_is_virtual(device) and images[device.name] in physical):
            found[device.name] = "virtual functions"
        elif not _is_virtual(device) and all(map(is_infiniband, device.ports.values())):
            slot = device.address.rpartition(".")[0]
            cards[slot or images[device.name] or device.name].append(device)
    bridges = {x.name for functions in filter(_is_bridge, cards.values()) for x in functions}
    if len(found) + len(bridges) == len(devices):  # As in a container: they are its only ports.
        found = {}
    return found | dict.fromkeys(bridges, "ports that manage NVSwitches")


def _is_bridge(functions: Sequence[Device]) -> bool:
    if any(x.manages_nvswitch for x in functions):  # Only root can read that.
        return True
    rows = (parse_port(Port("", ""), files) for x in functions for files in x.ports.values())
    return (
        len(functions) == _BRIDGE_FUNCTIONS
        and all(_type(x) == _BRIDGE_TYPE for x in functions)
        and all(row.gauges.get("speed_gbps", 0) <= _BRIDGE_GBPS for row in rows)
    )


def _read_port(host: str, device: Device, number: int, guid: int | None) -> Row:
    name, files = adapter_port_name(device.name, number), device.ports[number]
    row = parse_port(Port(host, name, guid, number if guid else None, type=PortType.ADAPTER), files)
    is_mellanox = device.name.startswith("mlx") or _type(device).startswith("MT")
    # Some RoCE drivers give the version of their RDMA engine, where ethtool gives the adapter's.
    if is_mellanox or is_infiniband(files):
        row.details = Details(firmware=version(device.files.get("fw_ver")))
    if files.get("link_layer", "").strip() != "Ethernet":
        return row
    # RoCE's rate is a guess at the interface's speed. Only Mellanox's drivers look theirs up.
    gbps = row.gauges.pop("speed_gbps", None)
    gbps = gbps if is_mellanox and gbps != _MLX5_PLACEHOLDER_GBPS else None
    if interface := _interface(device, number):
        netdev = parse_interface(row.port, {}, {"carrier": "1"} | interface)
        row.counters, gbps = netdev.counters | row.counters, netdev.gauges.get("speed_gbps", gbps)
    if gbps and row.gauges.get("up") != 0:
        row.gauges["speed_gbps"] = gbps
    return row


def _interface(device: Device, number: int) -> dict[str, str] | None:
    """Return the files of a RoCE port's own interface. A bond has none."""
    if device.bond_legs or "bond" in device.name:
        return None
    uplinks = {name: x for name, x in device.interfaces.items() if not is_representor(x)}
    if listed := uplinks.get(device.ports[number].get(NETDEV, "").strip()):
        return listed
    if len(uplinks) == 1 and number == 1:
        return next(iter(uplinks.values()))
    own = [x for x in uplinks.values() if x.get("dev_port", "").strip() == str(number - 1)]
    return own[0] if len(own) == 1 else None


def _add_planes(row: Row, planes: Sequence[Row]) -> None:
    """Show the planes' errors on their port, and a plane that is down as lost speed and lanes."""
    for name, (_, alias) in planes[0].counters.items():
        counts = [x.counters[name][0] for x in planes if name in x.counters]
        if len(counts) == len(planes) and not (name in _TRAFFIC and name in row.counters):
            total = max(counts) if name in _SHARED_BY_PLANES else sum(counts)
            if max(counts) <= alias.ceiling:
                total = min(total, alias.ceiling)  # A full counter must still read as full.
            row.count(alias, max(total, row.counters.get(name, (0,))[0]))
        if name == "link_downs":  # The highest count would hide another plane's downs.
            for lane, count in enumerate(counts):
                row.count(replace(alias, value=f"{name}_lane{lane}"), count)
    # While the whole port awaits a subnet manager, its planes do too.
    needed = ("up", "active") if row.gauges.get("active") else ("up",)
    working = [x for x in planes if all(x.gauges.get(name) != 0 for name in needed)]
    if not working or not row.gauges.get("up"):
        return
    speeds = [x.gauges.get("speed_gbps", 0) for x in working]
    whole = row.gauges.get("speed_gbps", 0)
    if len(working) > 1 and max(speeds) == whole:  # Each plane gives the rate of the whole port.
        speeds = [x / len(planes) for x in speeds]
    if all(speeds):
        row.gauges["speed_gbps"] = min(sum(speeds), whole or sum(speeds))
    if len(working) < len(planes) or (all(speeds) and min(speeds) < max(speeds)):
        row.gauges |= {"lanes": len(working), "expected_lanes": len(planes)}
        if all(speeds):
            row.gauges["expected_speed_gbps"] = max(speeds) * len(planes)
    else:
        row.gauges.setdefault("lanes", len(planes))


def _drop_shared_guids(found: HostPorts) -> None:
    """Cloned or virtual devices can share a GUID, and are still different ports."""
    for rows, rivals in ((found.other_rows, found.rows), (found.rows, [])):
        uses = Counter(row.port.identity for row in (*rows, *rivals))
        for row in rows:
            if uses[row.port.identity] > 1:
                row.port = row.port._replace(guid=None, number=None)
