"""The output of `perfquery`. It names a port only by its LID."""

import re
from dataclasses import replace

from fabwatch.formats.infiniband.ibqueryerrors import ALL_PORTS
from fabwatch.formats.infiniband.scan import count
from fabwatch.formats.infiniband.transcript import lines, unreadable
from fabwatch.model.batch import Row
from fabwatch.model.catalogue import CounterAlias, lookup
from fabwatch.model.topology import Port
from fabwatch.util.errors import ParseError

_HEADER = re.compile(r"# (Port[\w -]{0,60}) counters: (.{1,200}?) port (\d{1,3})\b")
_FIELD = re.compile(r"(\w+):\.+(.*)")
_DOTTED = re.compile(r"^[ \t]*+(\w++):\.{3}", re.MULTILINE)
_FEC = {
    "PortFECUncorrectableBlockCtr": CounterAlias("uncorrected_codewords", bits=32),
    # A wrong symbol nearly always holds one wrong bit.
    "PortFECCorrectedSymbolCtr": CounterAlias("corrected_bits", bits=32),
}


def recognise(text: str) -> bool:
    return bool(_HEADER.search(text)) or any(map(lookup, _DOTTED.findall(text)))


def parse_perfquery(text: str, unnamed: Port) -> tuple[list[Row], str]:
    """Return the ports, and the names of the counter sets that were queried.

    `unnamed` is the port for output that has lost its header, as through grep.
    """
    rows: dict[Port, Row] = {} if _HEADER.search(text) else {unnamed: Row(unnamed)}
    row, asked, wide = rows.get(unnamed), set(), False
    seen: set[str] = set()
    for number, line in lines(text):
        if header := _HEADER.search(line):
            port = _port(header[2], int(header[3]))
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


def _port(address: str, number: int) -> Port:
    lid = re.match(r"Lid (\d{1,5})\b", address)
    name = "all" if number == ALL_PORTS else str(number)
    return Port(f"lid-{int(lid[1])}" if lid else address, name, number=number)
