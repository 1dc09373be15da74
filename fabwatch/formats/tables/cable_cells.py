"""Reads a cable list's cells: media, speeds, roles, lengths and dates, as inventories word them."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from typing import TypeVar

import numpy as np

from fabwatch.formats.infiniband.ib_rates import LANE_GBPS
from fabwatch.formats.tables import cell_text, cells
from fabwatch.formats.tables.cable_headers import FACTS, REQUIRED, CableList
from fabwatch.formats.tables.cell_text import SPEED, Quantity, read_number
from fabwatch.formats.tables.columns import Column, ParsedTable
from fabwatch.model.catalogue import normalize_name
from fabwatch.model.topology import Medium, Module, Role, Tier
from fabwatch.util import arrow
from fabwatch.util.units import plural

_Value = TypeVar("_Value")
_Choice = TypeVar("_Choice", bound=StrEnum)


class PlanRole(StrEnum):
    HOST = Role.HOST
    SWITCH = Role.SWITCH
    OCS = "ocs"  # An optical circuit switch.


# Each is searched for among a cell's words, so `dac-passive` and `Multimode Fiber (OM4)` match.
_WORDS: dict[StrEnum, str] = {
    Medium.COPPER: r"copper|p?dac|l?acc|aec|twinax|direct attach|cat ?[3-8][ae]?|cr[1248]",
    Medium.OPTICAL: r"optic(?:al|s)?|aoc|[ms]mf|om[1-5]|os[12]|fib(?:er|re)|(?:multi|single) ?mode"
    r"|mpo|mtp|[dflsv]r[1248]",
    Medium.COHERENT: r"coherent|(?:[48]00g?)?zr",
    PlanRole.HOST: r"host|server|compute",
    PlanRole.SWITCH: r"switch|leaf|spine|core|tor",
}
_METRES = {
    unit: metres
    for metres, units in (
        (1000.0, "km kilometer kilometers kilometre kilometres"),
        (1.0, "m meter meters metre metres"),
        (0.01, "cm centimeter centimeters centimetre centimetres"),
        (0.001, "mm"),
        (1609.344, "mi mile miles"),
        (0.3048, "ft foot feet '"),
        (0.0254, 'in inch inches "'),
    )
    for unit in units.split()
}
_LENGTH = re.compile(r"(.*?) ?([a-z]*|['\"])\.?")
_GENERATION = re.compile(r"\b(?:ib[ -]?)?(?:4x ?)?([a-z]dr)(?:-?(10|[1248]00)\b)?(?: ib)?\b")
_ETHERNET = re.compile(r"(?<=g)(?:e|base-?\w+)$")  # 400GE, 400GBASE-DR4.
_ROUNDED = re.compile(r"[0-9](?:[.,][0-9]+)?e\+[0-9]+", re.IGNORECASE)
_MBPS = re.compile(r"[0-9]+000(?:\.0+)?")
_PER_GIGA = {"k": 1e6, "m": 1e3, "g": 1.0}
_UNKNOWN = ("", "unknown", "tbd", "tba", "na", "none")
_SEVERAL_PORTS = re.compile(r"\d ?[,;&+] ?\D*\d")
_NO_LINK = re.compile(r"power|usb|(?:dcim|circuits)\W+(?!interface$).+", re.IGNORECASE)
_NOT_LAID = re.compile(r"planned|decommission(?:ing|ed)")
_MAX_GBPS, _MAX_METRES = 1e6, 1e7
_DATES = 631_152_000, 4_102_444_800  # 1990 to 2100.


class CableCells:
    """A bad cell is an error under one of fabwatch's own headers, and otherwise only unknown.

    An inventory's `Type` or `Speed` may hold anything, and no link depends on a length or a date.
    """

    def __init__(self, table: ParsedTable, site: CableList) -> None:
        columns = dict(table.columns)
        for name, words in site.words.items():
            if column := columns.get(key := normalize_name(name)):
                columns[key] = cells.reworded(column, words)
        self.table, self._site = replace(table, columns=columns), site

    def names(self, name: str) -> list[str | None]:
        column = self._column(name)
        read = cell_text.name if column and _is_own(name, column) else _identifier
        return self._read(name, lambda text: None if _is_unknown(text) else read(text))

    def roles(self, side: str) -> list[PlanRole | None]:
        def read(text: str) -> PlanRole | None:
            is_termination = text.lower().startswith(("dcim", "circuits"))
            return None if is_termination else _choice(text, PlanRole, f"role_{side}")

        return self._read(f"role_{side}", read)

    def tiers(self) -> list[Tier | None]:
        return self._read("tier", lambda text: _choice(text, Tier, "tier"))

    def media(self) -> list[Medium | None]:
        return self._read("medium", lambda text: _choice(text, Medium, "medium"))

    def speeds(self) -> list[float | None]:
        if not (column := self._column("speed_gbps")):
            return self._nothing()
        unit = re.search(r"([kmg])b(?:it)?(?:/?s|ps)?\b", column.name.lower().replace("_", " "))
        mark = "." if cells.is_number(column.cells) else column.origin.decimal_mark
        # One number that must be in Mb/s puts the others in doubt.
        has_mbps = any(_MBPS.fullmatch(x or "") for x in cells.read_each(column, str, []))

        def read(text: str) -> float:
            text = _ETHERNET.sub("", _without_generation(_lower(text)))
            gbps = read_number(text, SPEED, mark, column.origin.localised)
            if is_bare := text[-1].isdecimal():
                gbps /= _PER_GIGA[unit[1] if unit else "g"]
            if not 0.001 <= gbps <= _MAX_GBPS:
                raise ValueError(f"a number from 0.001 to {_MAX_GBPS:g}")
            if is_bare and not unit and (gbps >= 2000 or has_mbps):
                raise ValueError("a speed with its unit, such as 400G")
            return gbps

        return self._read("speed_gbps", read)

    def modules(self) -> list[Module | None]:
        texts = (self._read(name, _fact) for name in ("vendor", "part", "serial"))
        modules = (
            Module(vendor, part, serial, length_m=length)
            for vendor, part, serial, length in zip(*texts, self._lengths(), strict=True)
        )
        return [each if any(each) else None for each in modules]

    def installed(self) -> list[float | None]:
        if not (column := self._column("installed")):
            return self._nothing()
        day_first = self._site.day_first
        day_first = column.alone().day_first if day_first is None else day_first

        def read(text: str) -> float | None:
            if _is_unknown(text):
                return None
            try:
                is_unix = re.fullmatch(r"[0-9]{9,10}(?:\.[0-9]+)?", text)
                time = float(text) if is_unix else cell_text.read_time(text, day_first)
            except ValueError as error:
                if str(error) != cell_text.EXPECTED_TIME:
                    fix = " (or set day_first in [cable_list] of the config)" * (day_first is None)
                    raise ValueError(f"{error}{fix}") from None
                time = 0
            if not _DATES[0] <= time < _DATES[1]:
                raise ValueError("a date such as 2026-01-31")
            return time

        return self._read("installed", read)

    def without_other_rows(self) -> ParsedTable:
        """Drop the rows of an inventory's export that are not one link between two ports."""
        table, reasons = self.table, dict[int, str]()
        for name in ("medium", "role_a", "role_b", "port_a", "port_b"):
            if (column := self._column(name)) and not _is_own(name, column):
                for row, text in enumerate(cells.read_each(column, str, [])):
                    if text and name.startswith("port") and _SEVERAL_PORTS.search(text):
                        reasons[row] = f"{column.name} has several ports; give each its own row"
                    elif text and not name.startswith("port") and _NO_LINK.fullmatch(text):
                        reasons[row] = f"{column.name} is {text!r}, which is no link's"
        for name in REQUIRED:
            if (column := self._column(name)) and not _is_own(name, column):
                for row, cell in enumerate(column.cells.to_pylist()):
                    if isinstance(cell, str) and cell.strip() and _is_unknown(cell):
                        reasons[row] = f"{column.name} is {cell!r}, so the cable has no known end"
        states = self._read("status", _lower)
        absent = {row: x for row, x in enumerate(states) if x and _NOT_LAID.fullmatch(x)}
        if len(absent) < len(states):  # A list with nothing else is the plan of a new fabric.
            reasons |= {row: f"its status is {state!r}" for row, state in absent.items()}
        for reason in dict.fromkeys(reasons.values()):
            first, *others = sorted(row for row, x in reasons.items() if x == reason)
            more = f" (as on {plural(len(others), 'more line')})" * bool(others)
            table.skip(table.lines.item(first), reason + more)
        if reasons:
            keep = ~np.isin(np.arange(len(table.lines)), list(reasons))
            lines = table.lines[keep]
            columns = {
                key: replace(x, cells=x.cells.filter(arrow.to_arrow(keep)), lines=lines)
                for key, x in table.columns.items()
            }
            self.table = replace(table, columns=columns, lines=lines)
        return self.table

    def _lengths(self) -> list[float | None]:
        if not (column := self._column("length")):
            return self._nothing()
        words = re.findall(r"[a-z]+", re.sub("(?i)length", " ", column.name).lower())
        units = [x for x in words if x in _METRES and (x != "in" or x == words[-1])]
        usual = units[-1] if units else self._site.length_unit or ""
        texts = cells.read_each(column, _lower, self.table.warnings)
        parts = [_LENGTH.fullmatch(x) if x and x not in _UNKNOWN else None for x in texts]
        bare = replace(column, cells=arrow.texts(x and x[1] for x in parts))
        mark = "." if cells.is_number(column.cells) else bare.alone().decimal_mark

        def read(text: str) -> float | None:
            if not (found := _LENGTH.fullmatch(text)) or not found[1][-1:].isdecimal():
                raise ValueError("a length such as 3 m or 10 ft")
            if (unit := found[2] or usual) not in _METRES:
                raise ValueError(
                    "a length with its unit, such as 3 m (or head the column length_m,"
                    " or set length_unit in [cable_list] of the config)"
                )
            metres = read_number(found[1], Quantity(), mark, localised=True) * _METRES[unit]
            if not 0 <= metres <= _MAX_METRES:
                raise ValueError("a length such as 3 m or 10 ft")
            return round(metres, 3) or None

        rows = zip(parts, self._read("length_unit", _lower), strict=True)
        whole = [x and (f"{x[0]} {unit}" if unit and not x[2] else x[0]) for x, unit in rows]
        return cells.read_each(replace(column, cells=arrow.texts(whole)), read, self.table.warnings)

    def _column(self, name: str) -> Column | None:
        return self.table.columns.get(normalize_name(name))

    def _nothing(self) -> list[_Value | None]:
        return [None] * len(self.table.lines)

    def _read(self, name: str, read: Callable[[str], _Value | None]) -> list[_Value | None]:
        if not (column := self._column(name)):
            return self._nothing()
        is_strict = _is_own(name, column) and name not in FACTS
        return cells.read_each(column, read, None if is_strict else self.table.warnings)


def _is_unknown(text: str) -> bool:
    return normalize_name(text) in _UNKNOWN


def _is_own(name: str, column: Column) -> bool:
    return normalize_name(column.name) == normalize_name(name)


def _choice(text: str, options: type[_Choice], column: str) -> _Choice:
    plain, words = normalize_name(_lower(text)), re.sub(r"[\W_]+", " ", _lower(text))
    found = [x for x in options if normalize_name(x) == plain] or [
        x for x in options if x in _WORDS and re.search(rf"\b(?:{_WORDS[x]})\b", words)
    ]
    if found == [Medium.OPTICAL, Medium.COHERENT]:
        return found[1]
    if len(found) != 1:
        fix = f"or a word that [cable_list.words.{column}] of the config explains"
        raise ValueError(f"one of {', '.join(options)} ({fix})")
    return found[0]


def _without_generation(text: str) -> str:
    """Turn `NDR` or `NDR200` into Gb/s. In `200G NDR`, the number is the speed."""
    if not (found := _GENERATION.search(text)) or found[1].upper() not in LANE_GBPS:
        return text
    width = 40 if found[2] == "10" else found[2] or 4 * LANE_GBPS[found[1].upper()]  # FDR10.
    return _GENERATION.sub("", text, count=1).strip(" ()/-") or f"{width}g"


def _fact(text: str) -> str | None:
    if _ROUNDED.fullmatch(text):
        raise ValueError("every digit (format the column as text, and type it again)")
    return None if _is_unknown(text) else _identifier(text)


def _identifier(text: str) -> str:
    """Undo a spreadsheet's thousands separators. A dot may be the maker's own."""
    return cell_text.name(text) if "." in text else cell_text.job_name(text)


def _lower(text: str) -> str:
    return unicodedata.normalize("NFKC", text).lower()
