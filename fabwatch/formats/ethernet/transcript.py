"""A saved terminal session of ethtool, which may hold several commands and interfaces."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from fabwatch.formats import shell
from fabwatch.formats.ethernet import ethtool
from fabwatch.formats.ethernet.ethtool import TextField, parse_fec, parse_link
from fabwatch.formats.ethernet.module import parse_module
from fabwatch.model.batch import Row
from fabwatch.model.catalogue import CounterAlias
from fabwatch.model.topology import port_from_name

_NAME = r"[\w.@:-]{1,32}"
_HEADERS = {
    "statistics": re.compile(r"NIC statistics:"),
    "link": re.compile(rf"Settings for ({_NAME}):"),
    "fec": re.compile(rf"FEC parameters for ({_NAME}):"),
    "module": re.compile(r"Identifier\s+: 0x.*|Offset\s+Values"),
}
_COMMAND = re.compile(
    rf"(?:^|[\s/$#>])ethtool((?: +--?[\w-]+){{0,4}}) +(?!version)(?:(\w{_NAME})(?:\s|$)|\$)"
)
_OPTIONS = {
    "statistics": re.compile(r".*(-S|--statistics)\b.*"),
    "fec": re.compile(r".*--show-fec.*"),
    "module": re.compile(r".*(-m|--module-info|--dump-module-eeprom)\b.*"),
    "link": re.compile(r"( +-I| +--include-statistics)?"),
}
_HEADING = re.compile(r"[-=#*> ]*((?:eth|en[opsxP]|hsn|swp|ib|bond)[\w.-]{0,24}\d[a-z]?)[-=#*<: ]*")
# Lines that identify output which has lost its header, as through grep.
_IDENTIFYING_LINES = {
    "link": re.compile(r"Link detected: "),
    "module": re.compile(r"(Vendor PN|Module temperature|Rcvr signal|Receiver signal|Laser).* : "),
}
_MAX_LINE = 400


class _Section(NamedTuple):
    kind: str  # Empty if it has no header.
    interface: str | None
    first_line: int
    lines: list[str]


class Transcript(NamedTuple):
    kinds: list[str]
    rows: list[Row]
    warnings: list[str]


def recognise(text: str) -> bool:
    return any(_outputs(text))


def parse_transcript(text: str, host: str, unnamed: str) -> Transcript:
    """Parse every command's output. An interface that nothing names is called `unnamed`."""
    rows: dict[str, Row] = {}
    seen: dict[tuple[str, str], int] = {}
    warnings = []
    for kind, interface, first_line, lines in _outputs(text):
        name = interface or unnamed
        times = seen[kind, name] = seen.get((kind, name), 0) + 1
        if times > 1:
            name = f"{name}-{times}"
            warnings.append(f"line {first_line}: more output of the same kind is shown as {name}")
        row = rows.setdefault(name, Row(port_from_name(host, name)))
        if warning := _read(row, kind, "\n".join(lines), first_line):
            warnings.append(f"line {first_line}: {warning}")
    kinds = list(dict.fromkeys(kind for kind, _ in seen))
    return Transcript(kinds, list(rows.values()), warnings)


def _read(row: Row, kind: str, text: str, first_line: int) -> str | None:
    """Add one command's output to the row. Return a warning if it had no values."""
    if kind == "link":
        gauges, reason = parse_link(text, first_line)
        row.gauges |= gauges
        row.details = row.details._replace(down_reason=reason)
        return None if gauges else "the output has no link state or speed"
    if kind == "module":
        if not (reading := parse_module(text, first_line)):
            return "a hex dump has no decoded fields; a newer ethtool or kernel may decode it"
        row.gauges |= reading.gauges()
        row.details = row.details._replace(module=reading.module)
        return None
    if kind == "fec":
        counts = parse_fec(text, first_line)
        for value, count in counts.items():
            row.count(CounterAlias(value), count)
        _mark_ethernet(row)
        return None if counts else "no FEC statistics; ask for them with ethtool -I --show-fec"
    for number, line in enumerate(text.split("\n"), first_line):
        name, _, value = line.rpartition(":")
        # Raise on a bad value, or a less accurate counter would silently replace it.
        if ethtool.is_known(name):
            TextField(number, name.strip(), value.strip()).as_count()
    statistics = ethtool.parse_statistics(text)
    counters = ethtool.parse_interface(row.port, statistics, {}).counters
    row.counters |= counters
    _mark_ethernet(row, is_slingshot="uncorrected_cw" in statistics)
    if not counters:
        return "this driver gives no counter of the physical port"
    if not ethtool.is_known_driver(statistics) and not all(map(ethtool.is_known, statistics)):
        return f"no error counter of {row.port.port}'s driver is known, so no errors were read"
    return None


def _mark_ethernet(row: Row, is_slingshot: bool = False) -> None:
    """Mark the Ethernet ports, which have their own limit for uncorrected codewords."""
    if "uncorrected_codewords" in row.counters:
        row.gauges["ethernet"] = min(row.gauges.get("ethernet", 1), float(not is_slingshot))


def _outputs(text: str) -> Iterator[_Section]:
    for output in _split(text):
        if kind := output.kind or _guess_kind(output.lines):
            yield output._replace(kind=kind)


def _guess_kind(lines: list[str]) -> str:
    for kind, pattern in _IDENTIFYING_LINES.items():
        if any(pattern.match(line.strip()[:_MAX_LINE]) for line in lines):
            return kind
    return "statistics" if ethtool.recognise("\n".join(lines)) else ""


def _split(text: str) -> Iterator[_Section]:
    """Split at each command, heading and header."""
    asked: list[tuple[str, str | None]] = []  # Each command's kind of output, and its interface.
    sections = [_Section("", None, 1, [])]
    for number, line in enumerate(text.split("\n"), 1):
        short, current = line.strip()[:_MAX_LINE], sections[-1]
        if commands := _commands(short):
            yield from _named(sections, asked)
            asked, names = commands, {name for _, name in commands}
            sections = [_Section("", names.pop() if len(names) == 1 else None, number + 1, [])]
            continue
        if heading := _HEADING.fullmatch(short):
            sections.append(_Section("", heading[1], number + 1, []))
            continue
        for kind, pattern in _HEADERS.items():
            if header := pattern.fullmatch(short):
                name = header[1] if header.groups() else current.interface
                sections.append(_Section(kind, name, number, []))
        sections[-1].lines.append(line)
    yield from _named(sections, asked)


def _commands(line: str) -> list[tuple[str, str | None]]:
    found = map(_COMMAND.search, shell.commands(line) if "ethtool" in line else ())
    return [
        (next((kind for kind, x in _OPTIONS.items() if x.fullmatch(each[1])), ""), each[2])
        for each in found
        if each
    ]


def _named(sections: list[_Section], asked: list[tuple[str, str | None]]) -> list[_Section]:
    """Name outputs in the order of their commands, unless one failed and the order is in doubt."""
    for kind in ("statistics", "module"):  # The others name their interface.
        names = [name for each, name in asked if each == kind]
        places = [at for at, section in enumerate(sections) if section.kind == kind]
        if len(names) == len(places) and all(names):
            for at, name in zip(places, names, strict=True):
                sections[at] = sections[at]._replace(interface=name)
    return sections
