"""Numbers as people and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

PLACEHOLDERS = (
    *("N/A", "n/a", "NA", "#N/A", "NaN", "nan", "null", "NULL", "None"),
    *("-", "--", "\N{EN DASH}", "\N{EM DASH}"),
)

# These three are also searched for by pyarrow, in whole columns.
AMBIGUOUS = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"  # 1.234: a fraction, or over a thousand?
# Excel saves a long number in a CSV file as it shows it, with six digits.
ROUNDED = r"^[1-9][.,][0-9]{4}[1-9]E\+1[1-9]$"
_PROOF = (
    r"^[+-]?(?:(?:0?|[0-9]{4,})D[0-9]+|[0-9]+D(?:[0-9]{1,2}|[0-9]{4,})|[0-9]+D[0-9]+[eE][+-]?[0-9]+"
    r"|[1-9][0-9]{0,2}(?:T[0-9]{3})+(?:T[0-9]{3}|D[0-9]+))$"
)
# For each decimal mark, the numbers that can only be read with it.
PROOFS = {
    ".": _PROOF.replace("D", r"\.").replace("T", ","),
    ",": _PROOF.replace("D", ",").replace("T", r"\."),
}

_WORDS = {"true": 1, "yes": 1, "up": 1, "false": 0, "no": 0, "down": 0}
_SIGNS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})
_PLAIN = re.compile(r"[+-]?(?:(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)")
_GROUPED = re.compile(r"([+-]?[1-9][0-9]{0,2}([., '])[0-9]{3}(?:\2[0-9]{3})*)(?!\2)([.,][0-9]+)?")
_MAX_LENGTH = 400  # Characters.
_NUMBER = "a number such as 12, -0.5 or 1e-9"
_ONE_WAY = (
    "a number that reads only one way (leave out a thousands separator, or add a 0 to decimals)"
)


class Quantity(NamedTuple):
    """What is known of a column's numbers before they are read."""

    whole: bool = False
    usual: float = float("inf")  # An ambiguous number is assumed to be no larger than this.
    units: Mapping[str, float] = {}  # What may follow a number, in lower case, and its factor.


_BIT_RATES = ("", "b", "be", "bps", "b/s", "bit/s")
SPEED = Quantity(
    usual=10_000,
    units={prefix + rate: gbps for prefix, gbps in (("g", 1), ("t", 1000)) for rate in _BIT_RATES},
)


def read_number(text: str, quantity: Quantity, mark: str | None, localised: bool) -> float:
    """Parse a number. `mark` is the table's decimal mark, if its other numbers reveal one.

    A whole number is exact. A ValueError says what was expected.
    """
    text = unicodedata.normalize("NFKC", text).translate(_SIGNS).lower()
    if text in _WORDS:
        return _WORDS[text]
    if len(text) > _MAX_LENGTH:
        raise ValueError(_NUMBER)
    factor: float = 1
    if unit := max(filter(text.endswith, quantity.units), key=len, default=None):
        text, factor = text.removesuffix(unit).rstrip(), quantity.units[unit]
    if re.match(AMBIGUOUS, text):
        text = _disambiguate(
            text, quantity._replace(usual=quantity.usual / factor), mark, localised
        )
    elif grouped := _GROUPED.fullmatch(text):
        text = grouped[1].replace(grouped[2], "") + (grouped[3] or "")
    elif re.fullmatch(r"0x[0-9a-f]{1,16}", text):
        return int(text, 16)
    if not _PLAIN.fullmatch(text):
        raise ValueError(_NUMBER)
    whole = re.fullmatch(r"\+?([0-9]{1,20})(?:[.,]0*)?", text)
    return (int(whole[1]) if whole else float(text.replace(",", "."))) * factor


def _disambiguate(text: str, quantity: Quantity, mark: str | None, localised: bool) -> str:
    separator, thousands = text[-4], text[:-4] + text[-3:]
    too_large = abs(int(thousands)) > quantity.usual
    if mark == separator or (too_large and not mark):
        return text
    if mark and not too_large:
        return thousands
    if not mark and not localised and quantity.whole == (separator == ","):
        return thousands if quantity.whole else text
    raise ValueError(_ONE_WAY)
