"""RDMA ports' sysfs files, saved as one text.

Either `counters/NAME=VALUE` lines under `== DEVICE port N`, or what `grep -r .` prints.
"""

import re

from fabwatch.util.errors import ParseError

_FILE = r"(?:(?:hw_)?counters|counters_ext)/\w{1,80}"
_HEADING = re.compile(r"=+ ([\w.-]{1,64}) port ([0-9]{1,3})[ =]*")
_ASSIGNED = re.compile(rf"({_FILE}) ?[=:](.*)")
_GREPPED = re.compile(
    rf"(?:[\w./:-]{{0,200}}/)?([\w.-]{{1,64}})/ports/([0-9]{{1,3}})/({_FILE}|\w{{1,40}}):(.*)"
)
DUMP_MARK = re.compile(rf"(?:^[ \t]*|/ports/[0-9]{{1,3}}/){_FILE} ?[=:]", re.MULTILINE)
_VALUE = re.compile(r"[0-9]{1,20}|N/A.*|")


def parse_rdma_dump(text: str) -> dict[tuple[str, int], dict[str, str]]:
    """Return the text of each sysfs file, by device and port number."""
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
