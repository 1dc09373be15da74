"""The output of `ethtool -I --show-fec`, as text or with `--json`."""

import re

from pydantic import NonNegativeInt

from fabwatch.formats.ethernet.fields import fields
from fabwatch.formats.json_document import Record, check, parse_json
from fabwatch.model.catalogue import FEC_BINS
from fabwatch.util.errors import ParseError

_VALUES = {
    "corrected_blocks": "corrected_codewords",
    "uncorrectable_blocks": "uncorrected_codewords",
    "corrected_bits": "corrected_bits",
}
# A bin for a range, such as fec_bit_err_1_to_3, has no place in the catalogue.
_BINS = {f"fec_bit_err_{wrong}": value for wrong, value in enumerate(FEC_BINS)}
_LANE = re.compile(r"lane ([0-9]{1,2})")
_MAX_LANES = 16


class _Count(Record):
    total: NonNegativeInt | None = None
    lanes: tuple[NonNegativeInt, ...] = ()


class _Bin(_Count):
    bin_low: int
    bin_high: int


class _Statistics(Record):
    corrected_blocks: _Count = _Count()
    uncorrectable_blocks: _Count = _Count()
    corrected_bits: _Count = _Count()
    hist: tuple[_Bin, ...] = ()


class _Interface(Record):
    ifname: str
    statistics: _Statistics = _Statistics()


def parse_fec(text: str, first_line: int = 1) -> dict[str, int]:
    """Return the counters that the driver provides, under the catalogue's names."""
    counts: dict[str, int] = {}
    above = None
    for field in fields(text, first_line):
        if lane := _LANE.fullmatch(field.name):
            if above:
                counts[f"{above}_lane{int(lane[1])}"] = field.as_count()
        elif above := _VALUES.get(field.name):
            counts[above] = field.as_count()
        elif value := _BINS.get(field.name):
            counts[value] = field._replace(value=field.value.partition("[")[0].strip()).as_count()
    return counts


def recognise_json(text: str) -> bool:
    return '"ifname"' in text and bool(re.search(r'"(config|active)"\s*:\s*\[', text))


def parse_fec_json(text: str) -> dict[str, dict[str, int]]:
    """Return each interface's counters, under the catalogue's names."""
    document = parse_json(text)
    if not isinstance(document, list):
        raise ParseError("expected a list of interfaces, as ethtool --json prints", 1)
    interfaces = (check(_Interface, each) for each in document)
    return {each.ifname: _counts(each.statistics) for each in interfaces}


def _counts(statistics: _Statistics) -> dict[str, int]:
    counts: dict[str, int | None] = {}
    for name, value in _VALUES.items():
        count: _Count = getattr(statistics, name)
        counts[value] = count.total
        counts |= {f"{value}_lane{n}": x for n, x in enumerate(count.lanes[:_MAX_LANES])}
    for each in statistics.hist:
        if 0 <= each.bin_low == each.bin_high < len(FEC_BINS):
            counts[FEC_BINS[each.bin_low]] = each.total
    return {value: count for value, count in counts.items() if count is not None}
