"""The saved formats that describe a fabric, and how to tell them apart."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from fabwatch.formats.infiniband import (
    ibdiagnet,
    iblinkinfo,
    ibnetdiscover,
    ibnetdiscover_lists,
    ibqueryerrors,
    ibswinfo,
)
from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.infiniband.scan import Scan
from fabwatch.formats.infiniband.transcript import split_tool_errors, tool_error_warnings
from fabwatch.model.topology import Port, Role, Topology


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


def _port_report(text: str, tool_errors: list[str]) -> Scan:
    scan = ibnetdiscover_lists.parse_port_report(text)
    for end, row in scan.rows.items():
        if tool_errors and end not in scan.fabric.cables:
            row.gauges = {}
    return scan


def _plain(parse: Callable[[str], Scan]) -> Callable[[str, list[str]], Scan]:
    return lambda text, _: parse(text)


# ibqueryerrors can print the lines of iblinkinfo, so it comes before it.
_FORMATS = (
    _Format("ibnetdiscover", ibnetdiscover.MARK.search, _ibnetdiscover),
    _Format("ibnetdiscover-ports", ibnetdiscover_lists.PORTS_MARK.search, _port_report),
    _Format("ibqueryerrors", ibqueryerrors.MARK.search, ibqueryerrors.parse_saved_ibqueryerrors),
    _Format("iblinkinfo", iblinkinfo.MARK.search, _plain(iblinkinfo.parse_saved_iblinkinfo)),
    _Format(
        "ibdiagnet-db-csv",
        ibdiagnet.DB_CSV_MARK.search,
        _plain(ibdiagnet.parse_db_csv),
    ),
    _Format(
        "ibdiagnet-net-dump",
        ibdiagnet.NET_DUMP_MARK.search,
        _plain(ibdiagnet.parse_net_dump),
    ),
    _Format("ibdiagnet-pm", ibdiagnet.PM_MARK.search, _plain(ibdiagnet.parse_pm)),
    _Format(
        "ibswitches",
        ibnetdiscover_lists.NODE_LIST_MARK.search,
        _plain(ibnetdiscover_lists.parse_node_list),
    ),
    _Format("ibswinfo", ibswinfo.recognise, _plain(ibswinfo.parse_ibswinfo)),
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
    return Topology(topology.nodes, tuple(links))
