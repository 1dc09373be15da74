"""The files under `/sys/class/infiniband/DEVICE/ports/N/`, read there or saved as one text."""

import re
from collections.abc import Mapping

from fabwatch.formats.infiniband.ib_rates import state_gauges, with_logical_state
from fabwatch.model.batch import Row
from fabwatch.model.catalogue import RDMA, CounterAlias, lookup
from fabwatch.model.topology import Port
from fabwatch.util.errors import ParseError

_TRAFFIC = ("port_xmit_data", "port_rcv_data", "port_xmit_packets", "port_rcv_packets")
_ERRORS = ("symbol_error", "link_error_recovery", "link_downed", "port_rcv_errors")
_OTHERS = ("port_xmit_discards", "port_xmit_wait")

# Each value's files in hw_counters/, mlx5's then bnxt_re's and irdma's. The first that reads is
# used: one lost packet raises several of these counters, so they are never added up.
_HARDWARE = (
    (CounterAlias("transport_retries"), ("packet_seq_err", "seq_err_naks_rcvd")),
    (CounterAlias("transport_timeouts"), ("local_ack_timeout_err", "to_retransmits")),
    *((CounterAlias(value), names) for value, names in RDMA.items()),
)

# Nothing else is opened: each read can be a command to the adapter's firmware.
_PORT_FILES = (
    *(f"counters/{name}" for name in (*_TRAFFIC, *_ERRORS, *_OTHERS)),
    *(f"counters_ext/{name}_64" for name in _TRAFFIC),
)
COUNTER_FILES = (*_PORT_FILES, *(f"hw_counters/{x}" for _, names in _HARDWARE for x in names))
STATE_FILES = ("state", "phys_state", "rate", "link_layer", "sm_lid")

_NO_STATE = ("", "<unknown>", "no state change", "???")
_RATE = re.compile(r"(\d{1,5}(?:\.\d+)?) Gb/sec(?: \((\d{1,2})X)?")
_NUMBER = re.compile(r"[0-9]{1,20}")
_LID = re.compile(r"0x[0-9a-fA-F]{1,4}|0|[1-9][0-9]{0,4}")
_NO_LID = 0xFFFF
_FILE = r"(?:(?:hw_)?counters|counters_ext)/\w{1,80}"
_HEADING = re.compile(r"=+ ([\w.-]{1,64}) port ([0-9]{1,3})[ =]*")
_ASSIGNED = re.compile(rf"({_FILE}) ?[=:](.*)")
_GREPPED = re.compile(
    rf"(?:[\w./:-]{{0,200}}/)?([\w.-]{{1,64}})/ports/([0-9]{{1,3}})/({_FILE}|\w{{1,40}}):(.*)"
)
DUMP_MARK = re.compile(rf"(?:^[ \t]*|/ports/[0-9]{{1,3}}/){_FILE} ?[=:]", re.MULTILINE)
_VALUE = re.compile(r"[0-9]{1,20}|N/A.*|")


def parse_port(port: Port, files: Mapping[str, str]) -> Row:
    """Parse the port's readable files into a row, skipping counters that say N/A."""
    row = Row(port)
    for path in _PORT_FILES:
        text, alias = files.get(path, "").strip(), lookup(path.partition("/")[2])
        if alias and _NUMBER.fullmatch(text):
            narrow = row.counters.get(alias.value)
            if narrow is None or int(text) >= narrow[0]:  # mlx4's 64-bit versions can read 0.
                row.count(alias, int(text))
    for alias, names in _HARDWARE:
        texts = (files.get(f"hw_counters/{name}", "").strip() for name in names)
        if count := next(filter(_NUMBER.fullmatch, texts), None):
            row.count(alias, int(count))

    is_infiniband = files.get("link_layer", "InfiniBand").strip() != "Ethernet"
    physical, logical = (files.get(name, "").partition(":")[2] for name in ("phys_state", "state"))
    # A driver with no physical state leaves it at 0, which each tool prints differently.
    if is_infiniband and physical.strip().lower() not in _NO_STATE:
        row.gauges = state_gauges(physical, logical)
    # RoCE calls any port without a link "Disabled", so only the logical state is used.
    elif logical.strip():
        row.gauges = {"up": float(logical.strip().upper() != "DOWN")}
        row.gauges = with_logical_state(row.gauges, logical if is_infiniband else "")
    lid = _LID.fullmatch(files.get("sm_lid", "").strip())
    if lid and is_infiniband and row.gauges.get("up"):
        row.gauges["sm_lid"] = int(lid[0], 0) % _NO_LID
    if row.gauges.get("up") != 0 and (rate := _RATE.match(files.get("rate", "").strip())):
        row.gauges["speed_gbps"] = float(rate[1])
        if rate[2]:
            row.gauges["lanes"] = float(rate[2])
    return row


def parse_guid(text: str) -> int | None:
    digits = text.strip().replace(":", "")
    return int(digits, 16) or None if re.fullmatch(r"[0-9a-fA-F]{16}", digits) else None


def parse_rdma_dump(text: str) -> dict[tuple[str, int], dict[str, str]]:
    """Return the text of each sysfs file, by device and port number.

    The text is `counters/NAME=VALUE` lines under `== DEVICE port N`, or what `grep -r .` prints.
    """
    ports: dict[tuple[str, int], dict[str, str]] = {}
    port = None
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if heading := _HEADING.fullmatch(line):
            port = heading[1], int(heading[2])
            continue
        if grepped := _GREPPED.fullmatch(line):
            port, path, value = (grepped[1], int(grepped[2])), grepped[3], grepped[4].strip()
        elif assigned := _ASSIGNED.fullmatch(line):
            path, value = assigned[1], assigned[2].strip()
        else:
            continue
        if port is None:
            raise ParseError("a counter before any '== DEVICE port N' line", number)
        files = ports.setdefault(port, {})
        if path in files:  # Otherwise the next port's counters would be read as this port's.
            raise ParseError(f"{path} repeats for {port[0]}: is a heading missing?", number)
        if "/" in path and not _VALUE.fullmatch(value):
            raise ParseError(f"{path}: expected a count, got {value[:40]!r}", number)
        files[path] = value
    if not ports:
        raise ParseError("no line gives a device, a port and a counter", 1)
    return ports
