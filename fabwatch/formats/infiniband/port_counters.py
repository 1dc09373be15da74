"""Port counters from `ibqueryerrors`, and from `perfquery`, which names a port only by its LID."""

import re
from dataclasses import dataclass, field, replace

from fabwatch.formats.infiniband.iblinkinfo import add_links, parse_link_line
from fabwatch.formats.infiniband.ibnetdiscover import End
from fabwatch.formats.infiniband.scan import Scan, Zeros, count
from fabwatch.formats.infiniband.transcript import GUID, lines, unreadable
from fabwatch.model.batch import Row
from fabwatch.model.catalogue import CounterAlias, lookup
from fabwatch.model.topology import Port
from fabwatch.util.errors import ParseError

ALL_PORTS = 255

_ERRORS = (
    "SymbolErrorCounter",
    "LinkErrorRecoveryCounter",
    "LinkDownedCounter",
    "PortRcvErrors",
    "PortRcvSwitchRelayErrors",
    "PortXmitDiscards",
    "PortXmitConstraintErrors",
    "PortRcvConstraintErrors",
    "LocalLinkIntegrityErrors",
    "ExcessiveBufferOverrunErrors",
    "VL15Dropped",
    "PortXmitWait",
)
ERROR_COUNTERS = tuple(alias for alias in map(lookup, _ERRORS) if alias)

_PORT = re.compile(r"GUID 0x([0-9a-fA-F]{1,16}) port (\d{1,3}|ALL):(.*)")
_VALUE = re.compile(r"\[(\w+) == (\d{1,20})( \([^)]*\))?\]")
_FAILURE = re.compile(r"query failed on (.*), Lid (\d{1,5}) port (\d{1,3})")
_FAILURES = re.compile(r"(\d{1,9}) PMA query failures")
_HEADER = re.compile(rf'(Errors|Data Counters) for (?:{GUID} )?"?(.*?)"?')
MARK = re.compile(r"GUID 0x[0-9a-fA-F]+ port \w+: \[|## Summary: \d+ nodes checked")
_THRESHOLD = re.compile(r"\[(\w+) = 0*[1-9]")
_LINK_INFO = "Link info:"
_PERFQUERY_HEADER = re.compile(r"# (Port[\w -]{0,60}) counters: (.{1,200}?) port (\d{1,3})\b")
_FIELD = re.compile(r"(\w+):\.+(.*)")
_DOTTED = re.compile(r"^[ \t]*+(\w++):\.{3}", re.MULTILINE)
_FEC = {
    "PortFECUncorrectableBlockCtr": CounterAlias("uncorrected_codewords", bits=32),
    # A wrong symbol nearly always holds one wrong bit.
    "PortFECCorrectedSymbolCtr": CounterAlias("corrected_bits", bits=32),
}


@dataclass(slots=True)
class Report:
    """One run's counters. Without `--counters`, a missing one is zero unless its query failed."""

    # By GUID and port. For an adapter, that is its port GUID, or its node GUID with `--counters`.
    ports: dict[tuple[int, int], list[tuple[CounterAlias, int]]] = field(default_factory=dict)
    failed: set[tuple[int, int]] = field(default_factory=set)  # By LID and port, or ALL_PORTS.


def parse_ibqueryerrors(stdout: str, stderr: str) -> Report:
    """Parse a live run, and raise unless it accounts for every port."""
    report = Report()
    for number, line in lines(stdout):
        if port := _port_line(line, number):
            report.ports.setdefault(port[0], []).extend(port[1])
    if "## Summary" not in stdout:
        raise ParseError("there is no summary, so the scan did not finish")
    failures = _FAILURE.findall(stderr)
    if (counted := _failures(stdout)) > len(failures):
        raise ParseError(f"{counted} queries failed, and ibqueryerrors does not say which")
    report.failed = {(int(lid), int(port)) for _, lid, port in failures}
    return report


def parse_saved_ibqueryerrors(text: str, tool_errors: list[str]) -> Scan:
    scan, links, header, end = Scan(), [], None, None
    for number, line in lines(text):
        if match := _HEADER.fullmatch(line):
            header, end = match, None
            scan.variant = "--counters" if match[1] != "Errors" else scan.variant
        elif port := _port_line(line, number):
            end = port[0]
            # With --counters, an adapter's header has a GUID too.
            is_switch = bool(header[2]) if header and header[1] == "Errors" else None
            scan.add_device(end, header[3] if header else "", 0, is_switch)
            row = scan.row(end)
            for alias, raw in port[1]:
                count(row, alias, raw)
        elif line.startswith(_LINK_INFO) and end and end[1]:
            if not (link := parse_link_line(line.removeprefix(_LINK_INFO))):
                raise unreadable(line, number)
            link.near.guid, link.near.port = end[0], str(end[1])
            links.append(link)
    add_links(scan, links)
    if not scan.variant:
        _read_summary(scan, text, tool_errors)
    return scan


def _port_line(line: str, number: int) -> tuple[End, list[tuple[CounterAlias, int]]] | None:
    match = _PORT.search(line)
    if not match and line.startswith("GUID 0x"):
        raise unreadable(line, number)
    if not match or match[2] == "ALL":  # The switch's own sum would count everything twice.
        return None
    if _VALUE.sub("", match[3]).strip():
        raise unreadable(line, number)
    values = []
    for name, value, suffix in _VALUE.findall(match[3]):
        if alias := lookup(name):
            # Traffic counters always have the suffix. The others have it only if they are 64-bit.
            wide = suffix and (alias.bits < 32 or alias.value == "tx_wait_ticks")
            values.append((replace(alias, bits=64) if wide else alias, int(value)))
    return (int(match[1], 16), int(match[2])), values


def _failures(text: str) -> int:
    counted = _FAILURES.search(text)
    return int(counted[1]) if counted else 0


def _read_summary(scan: Scan, text: str, tool_errors: list[str]) -> None:
    """Use the summary to decide which unlisted counters are known to be zero."""
    summary = text.partition("## Summary")[2]
    suppressed = summary.partition("Suppressed:")[2].partition("\n")[0].split()
    unsure = {x.value for x in map(lookup, (*_THRESHOLD.findall(summary), *suppressed)) if x}
    failed = tuple(match[1] for match in map(_FAILURE.search, tool_errors) if match)
    unreached = any("DR path" in each for each in tool_errors)
    everywhere = bool(summary) and _failures(summary) <= len(failed) and not unreached
    sure = tuple(each for each in ERROR_COUNTERS if each.value not in unsure)
    scan.zeros = Zeros(sure, everywhere, failed)
    if not everywhere:
        why = "some queries failed" if summary else "the file has no summary"
        scan.warnings.append(f"{why}, so nodes that are not listed may still have errors")
    if unsure:
        names = ", ".join(sorted(unsure))
        scan.warnings.append(f"ibqueryerrors hides some counts of {names}, so those are unknown")


def recognise_perfquery(text: str) -> bool:
    return bool(_PERFQUERY_HEADER.search(text)) or any(map(lookup, _DOTTED.findall(text)))


def parse_perfquery(text: str, unnamed: Port) -> tuple[list[Row], str]:
    """Return the ports, and the names of the counter sets that were queried.

    `unnamed` is the port for output that has lost its header, as through grep.
    """
    rows: dict[Port, Row] = {} if _PERFQUERY_HEADER.search(text) else {unnamed: Row(unnamed)}
    row, asked, wide = rows.get(unnamed), set(), False
    seen: set[str] = set()
    for number, line in lines(text):
        if header := _PERFQUERY_HEADER.search(line):
            port = _perfquery_port(header[2], int(header[3]))
            row, wide = rows.setdefault(port, Row(port)), header[1] == "Port extended"
            asked.add(header[1])
        elif line.startswith("# Port"):
            row = None  # Settings, such as those that -c prints.
        elif row and (field := _FIELD.match(line)):
            alias = _FEC.get(field[1]) or lookup(field[1])
            if alias and not re.fullmatch(r"[0-9]{1,20}", field[2]):
                raise unreadable(line, number)
            if alias and row.port is unnamed:
                if field[1] in seen:
                    raise ParseError(f"{field[1]} repeats; keep each port's '# Port' line", number)
                seen.add(field[1])
            if alias:
                count(row, replace(alias, bits=64) if wide else alias, int(field[2]))
    return list(rows.values()), ", ".join(sorted(asked))


def _perfquery_port(address: str, number: int) -> Port:
    lid = re.match(r"Lid (\d{1,5})\b", address)
    name = "all" if number == ALL_PORTS else str(number)
    return Port(f"lid-{int(lid[1])}" if lid else address, name, number=number)
