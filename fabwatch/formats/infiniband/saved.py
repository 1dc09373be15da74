"""Tells apart the saved formats that describe a fabric, and parses the simplest of them."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from fabwatch.formats.infiniband import ibdiagnet, iblinkinfo, ibnetdiscover, port_counters
from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.infiniband.ib_rates import LANE_GBPS, rate_gauges
from fabwatch.formats.infiniband.ibnetdiscover import Device
from fabwatch.formats.infiniband.scan import Scan
from fabwatch.formats.infiniband.transcript import (
    GUID,
    lines,
    split_tool_errors,
    tool_error_warnings,
    unreadable,
)
from fabwatch.model.topology import Port, Role, Topology

_IBSWINFO_MARK = re.compile(r"^[ \t]*GUID +\| 0x", re.MULTILINE)
_STATUSES = ("status", "DC power")
_END = rf"(SW|CA|RT)\s+(\d{{1,5}})\s+(\d{{1,3}})\s+{GUID}"
_PORTS_MARK = re.compile(r"^[ \t]*(?:SW|CA|RT)[ \t]+\d+[ \t]+\d+[ \t]+0x", re.MULTILINE)
_NEAR = re.compile(rf"{_END}\s+(?:(\d{{1,2}})x|\?+)\s+(\S+)\s+(.*)")
_FAR = re.compile(rf"- {_END}\s+\( '(.*?)' - '(.*)' \)")
_NODE_LIST_MARK = re.compile(
    r"^[ \t]*(?:Switch|Ca|Rt|Router)[ \t]*: 0x[0-9a-fA-F]+ ports ", re.MULTILINE
)
_LISTED_NODE = re.compile(rf'(\w+)\s*: {GUID} ports (\d{{1,3}}) [^"]*"(.*)"')


def _is_ibswinfo(text: str) -> bool:
    return bool(_IBSWINFO_MARK.search(text)) and "part number" in text


def _ibswinfo(text: str) -> Scan:
    """Parse an unmanaged switch's sensors. Its temperature goes to port 0, the switch itself."""
    scan, description, supply = Scan(has_node_guids=True), "", ""
    row, previous = None, ""
    for number, line in lines(text):
        key, bar, value = (part.strip() for part in line.partition("|"))
        if not bar:
            supply = ""
            description = previous if line.startswith("===") and previous else description
            previous = "" if line.startswith(("===", "---")) else line
        elif key == "GUID":
            if not (guid := re.fullmatch(GUID, value)):
                raise unreadable(line, number)
            scan.add_device((int(guid[1], 16), 0), description, 0, is_switch=True)
            row = scan.row((int(guid[1], 16), 0))
        elif key == "temperature (C)" and row:
            if not re.fullmatch(r"-?[0-9]{1,3}", value):
                raise unreadable(line, number)
            row.gauges["temperature_celsius"] = float(value)
        elif key.endswith(_STATUSES):
            supply = key.split()[0] if key.startswith("PSU") else supply
            if value != "OK":
                part = key if key.startswith(supply) else f"{supply} {key}"
                scan.warnings.append(f"the switch reports {part} {value}")
    return scan


def _port_report(text: str, tool_errors: list[str]) -> Scan:
    """Parse the one-line list of `ibnetdiscover --ports`."""
    scan = Scan()
    for number, line in lines(text):
        if not _PORTS_MARK.match(line):
            continue
        near = _NEAR.fullmatch(line)
        far = near and _FAR.fullmatch(near[7])
        if not near or (not far and re.match(r"-( |$)", near[7])):
            raise unreadable(line, number)
        end = int(near[4], 16), int(near[3])
        description = far[5] if far else near[7].removeprefix("'").removesuffix("'")
        scan.add_device(end, description, int(near[2]), near[1] == "SW")
        # The rate that is printed for a port with no peer means nothing.
        scan.row(end).gauges = {"up": float(bool(far))}
        if far:
            scan.row(end).gauges |= rate_gauges(int(near[5] or 0), LANE_GBPS.get(near[6]))
            far_end = int(far[4], 16), int(far[3])
            scan.add_device(far_end, far[6], int(far[2]), far[1] == "SW")
            scan.connect(end, far_end)
    scan.count_ports()
    for end, row in scan.rows.items():
        if tool_errors and end not in scan.fabric.cables:
            row.gauges = {}
    return scan


def _node_list(text: str) -> Scan:
    """Parse the list of `ibnetdiscover --list`, `ibswitches` or `ibhosts`."""
    scan = Scan(has_node_guids=True)
    for number, line in lines(text):
        if _NODE_LIST_MARK.match(line):
            if not (match := _LISTED_NODE.match(line)):
                raise unreadable(line, number)
            device = Device(match[4], match[1] == "Switch", int(match[3]))
            scan.fabric.devices[int(match[2], 16)] = device
    return scan


class _Format(NamedTuple):
    name: str
    recognise: Callable[[str], object]
    parse: Callable[[str, list[str]], Scan]  # Takes the text and the tool's error lines.


def _ibnetdiscover(text: str, tool_errors: list[str]) -> Scan:
    found = ibnetdiscover.parse_ibnetdiscover(text)
    scan = Scan(found, has_node_guids=True)
    for end, cable in found.cables.items():
        gauges = {"up": 1, "speed_gbps": cable.speed_gbps, "lanes": cable.lanes}
        scan.row(end).gauges = {name: value for name, value in gauges.items() if value}
    if not tool_errors:  # After a timeout, the tool omits the link as if it were down.
        scan.complete = {guid for guid, x in found.devices.items() if x.is_switch and x.ports}
    return scan


def _plain(parse: Callable[[str], Scan]) -> Callable[[str, list[str]], Scan]:
    return lambda text, _: parse(text)


# ibqueryerrors can print the lines of iblinkinfo, so it comes before it.
_FORMATS = (
    _Format("ibnetdiscover", ibnetdiscover.MARK.search, _ibnetdiscover),
    _Format("ibnetdiscover-ports", _PORTS_MARK.search, _port_report),
    _Format("ibqueryerrors", port_counters.MARK.search, port_counters.parse_saved_ibqueryerrors),
    _Format("iblinkinfo", iblinkinfo.MARK.search, _plain(iblinkinfo.parse_saved_iblinkinfo)),
    _Format("ibdiagnet-db-csv", ibdiagnet.DB_CSV_MARK.search, _plain(ibdiagnet.parse_db_csv)),
    _Format("ibdiagnet-net-dump", ibdiagnet.NET_DUMP_MARK.search, _plain(ibdiagnet.parse_net_dump)),
    _Format("ibdiagnet-pm", ibdiagnet.PM_MARK.search, _plain(ibdiagnet.parse_pm)),
    _Format("ibswitches", _NODE_LIST_MARK.search, _plain(_node_list)),
    _Format("ibswinfo", _is_ibswinfo, _plain(_ibswinfo)),
)


def recognise(head: str) -> bool:
    return any(each.recognise(head) for each in _FORMATS)


def parse_scan(head: str, whole: Callable[[], str] | None = None) -> tuple[str, Scan] | None:
    """Return a file's format name and scan, or None if it has none of these formats.

    `whole` gives all of the text, where `head` is only its start.
    """
    text = cache(whole or (lambda: head))
    if "DR path" in head:  # Progress lines and timeouts come first, and can fill the head.
        head = text()
    if not (saved := next((each for each in _FORMATS if each.recognise(head)), None)):
        return None
    output, tool_errors = split_tool_errors(text())
    scan = saved.parse(output, tool_errors)
    scan.warnings += tool_error_warnings(tool_errors)
    scan.finalize()
    return saved.name, scan


def as_plan(scan: Scan, namer: Namer) -> Topology:
    """Convert a scan to a cabling plan. Adapters that lack a node GUID are matched by name."""
    topology, _ = namer.name(scan.fabric)
    if scan.has_node_guids:
        return topology
    hosts = {node.name for node in topology.nodes if node.role is Role.HOST}

    def named(port: Port) -> Port:
        return port._replace(guid=None) if port.node in hosts else port

    links = (link._replace(a=named(link.a), b=named(link.b)) for link in topology.links)
    return replace(topology, links=tuple(links), addressed=tuple(map(named, topology.addressed)))
