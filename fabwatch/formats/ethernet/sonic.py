"""SONiC's `show interfaces` tables: counters, fec-stats, fec-histogram and flap."""

import re
from collections.abc import Iterator

from fabwatch.formats.ethernet.ethtool import TextField
from fabwatch.model.batch import Row
from fabwatch.model.catalogue import FEC_BINS, CounterAlias, normalize_name
from fabwatch.model.topology import Port
from fabwatch.util.errors import ParseError

# By normalized heading. FEC_SYMBOL_ERR is left out, since it counts corrected symbols.
_COUNTERS = {
    "rxok": "rx_packets",
    "txok": "tx_packets",
    "rxerr": "rx_errors",
    "rxdrp": "rx_discards",
    "txdrp": "tx_discards",
    "feccorr": "corrected_codewords",
    "fecuncorr": "uncorrected_codewords",
    "flapcount": "link_transitions",  # It rises at each change of state, up or down.
}
_RATIOS = {"fecpreber": "raw_ber", "fecpostber": "effective_ber"}
_STATES: dict[str, dict[str, dict[str, float]]] = {
    "state": {"u": {"up": 1}, "d": {"up": 0}, "x": {"up": 0, "enabled": 0}},
    "oper": {"up": {"up": 1}, "down": {"up": 0}},
    "admin": {"up": {"enabled": 1}, "down": {"enabled": 0}},
}
HEADING = re.compile(
    r"^[ \t]*(IFACE +STATE +\w|Interface +Flap Count|Symbol Errors Per Codeword +Codewords)",
    re.MULTILINE,
)
_HISTOGRAM_OF = re.compile(r"fec-histogram +(\w[\w/.-]{0,31})")
_BIN = re.compile(r"BIN([0-9]{1,2}):?")
_RATIO = re.compile(r"[0-9]{1,3}(\.[0-9]{1,20})?([eE][-+]?[0-9]{1,3})?")
_UNKNOWN = ("N/A", "Never")


def parse_sonic(text: str, switch: str, unnamed: str) -> list[Row]:
    """Parse every table. A histogram's port is `unnamed`, unless the command above it names one."""
    rows: dict[str, Row] = {}
    lines = text.split("\n")
    for index, line in enumerate(lines):
        if command := _HISTOGRAM_OF.search(line):
            unnamed = command[1]
        if HEADING.match(line):
            for first, *cells in _table(lines, index):
                wrong = _BIN.fullmatch(first.value)
                name = unnamed if wrong else first.value
                row = rows.setdefault(name, Row(Port(switch, name)))
                for cell in cells:
                    _read(row, cell, int(wrong[1]) if wrong else None)
    if not rows:
        raise ParseError("the table has no rows", len(lines))
    return list(rows.values())


def _table(lines: list[str], heading: int) -> Iterator[list[TextField]]:
    """Yield a table's rows. Two or more spaces separate cells, since a cell can hold one."""
    names = re.split(r"\s{2,}", lines[heading].strip())
    for index in range(heading + 1, len(lines)):
        line = lines[index].strip()
        if line and not line.strip("- "):
            continue
        cells = re.split(r"\s{2,}", line)
        is_row = re.fullmatch(r"[\w/.:-]+", cells[0]) and re.search(r"[0-9]", cells[0])
        if not is_row:
            return
        if len(cells) != len(names) or len(cells) < 2:
            raise ParseError(f"{len(cells)} cells under {len(names)} headings", index + 1)
        yield [TextField(index + 1, name, cell) for name, cell in zip(names, cells, strict=True)]


def _read(row: Row, cell: TextField, wrong_symbols: int | None) -> None:
    heading, value = normalize_name(cell.name), _COUNTERS.get(normalize_name(cell.name))
    if wrong_symbols is not None and wrong_symbols < len(FEC_BINS):
        value = FEC_BINS[wrong_symbols]
    if cell.value in _UNKNOWN:
        return
    if value:
        row.count(CounterAlias(value), cell._replace(value=cell.value.replace(",", "")).as_count())
    elif heading in _STATES:
        row.gauges |= _STATES[heading].get(cell.value.lower(), {})
    elif heading in _RATIOS:
        if not _RATIO.fullmatch(cell.value) or float(cell.value) > 1:
            raise cell.broken("a ratio")
        row.gauges[_RATIOS[heading]] = float(cell.value)
