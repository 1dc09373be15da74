"""Parses Slurm host lists, such as `node[001-004,010],login1`."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache

from fabwatch.util.errors import ParseError

MAX_HOSTS = 1_000_000
MAX_IN_A_FILE = 20_000_000
MAX_NAME = 255
MAX_PATTERNS = 50_000

_ITEM = re.compile(r"(?:[^,\s\[\]]|\[[^\[\]]*+\])++")
_MAX_NAMED = 1000
_BRACKETED = re.compile(r"\[\d+[-,]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")

_Group = list[tuple[range, int]]  # Numbers, and the digits that they are padded to.


def expand(text: str, limit: int = MAX_HOSTS) -> tuple[str, ...]:
    hosts: list[str] = []
    for pieces, groups, _ in _items(text, limit):
        choices = [[piece] for piece in pieces]
        choices[1::2] = [
            [f"{number:0{width}}" for numbers, width in group for number in numbers]
            for group in groups
        ]
        hosts += map("".join, itertools.product(*choices))
    return tuple(dict.fromkeys(hosts))


def count(text: str) -> int:
    """Count a list's hosts without expanding it. One that is named twice counts twice."""
    return sum(size for _, _, size in _items(text, MAX_HOSTS))


def check_total(lists: Iterable[tuple[str, str]], free: int = 0) -> None:
    """Refuse a file whose host lists would fill memory, before any of them is expanded.

    Each list is paired with its place, such as "line 3". Its first `free` hosts do not count.
    """
    total, counted = 0, cache(count)
    for place, text in lists:
        with suppress(ParseError):  # Its reader will say what is wrong with it.
            total += max(counted(text) - free, 0)
        if total > MAX_IN_A_FILE:
            over = f"its host lists name over {MAX_IN_A_FILE:,} hosts in all"
            raise ParseError(f"{place}: {over}; split it")


def _items(text: str, limit: int) -> Iterator[tuple[list[str], list[_Group], int]]:
    """Yield each item's pieces, its bracketed groups, and the number of hosts that it names."""
    if _ITEM.sub("", text).replace(",", "").strip():
        raise ParseError(f"unbalanced brackets in the host list {text[:80]!r}")
    if ";" in text:
        raise ParseError(f"a semicolon in the host list {text[:80]!r}; put commas between hosts")
    total = 0
    for item in (match[0] for match in _ITEM.finditer(text)):
        pieces = re.split(r"\[(.*?)\]", item, flags=re.DOTALL)
        groups = [_ranges(piece) for piece in pieces[1::2]]
        digits = sum(max(max(width, len(str(x[-1]))) for x, width in group) for group in groups)
        if digits + sum(map(len, pieces[::2])) > MAX_NAME:
            raise ParseError(f"the host name {item[:80]!r} is over {MAX_NAME} characters long")
        size = math.prod(sum(len(numbers) for numbers, _ in group) for group in groups)
        if (total := total + size) > limit:
            raise ParseError(f"the host list {text[:80]!r} names more than {limit:,} hosts")
        yield pieces, groups, size


def expand_bracketed(
    names: Iterable[str], is_known: Callable[[str], object] = lambda _: False
) -> tuple[str, ...]:
    """Expand the names that are host lists. The others may hold spaces, commas or brackets."""
    expanded: list[str] = []
    for name in names:
        expanded += (
            expand(name, _MAX_NAMED) if _BRACKETED.search(name) and not is_known(name) else [name]
        )
        if len(expanded) > _MAX_NAMED:
            raise ParseError(f"that names more than {_MAX_NAMED:,} things")
    return tuple(expanded)


def parse_patterns(texts: Iterable[str]) -> tuple[str, ...]:
    """Expand the host lists among names that a user typed, and keep the shell patterns."""
    patterns: dict[str, None] = {}
    for text in texts:
        patterns[text] = None  # A name may itself hold a space or a comma.
        try:
            patterns |= dict.fromkeys(expand(text, MAX_PATTERNS))
        except ParseError:
            if not any(map(str.isalpha, text.partition("[")[2].partition("]")[0])):
                raise
        if len(patterns) > MAX_PATTERNS:
            raise ParseError(
                f"that names more than {MAX_PATTERNS:,} nodes; use a pattern such as gpu*"
            )
    # As a shell pattern, gpu[01-04] would match gpu1.
    return tuple(x for x in patterns if "[" not in x or not x.partition("[")[2][:1].isdigit())


def parse_racks(texts: Iterable[str]) -> tuple[str, ...]:
    """Expand lists of racks. A space is part of a name, as in `Row [1-3]`."""
    patterns = parse_patterns(x.replace(" ", "\N{OPEN BOX}") for x in texts)
    return tuple(x.replace("\N{OPEN BOX}", " ") for x in patterns)


def _ranges(text: str) -> _Group:
    ranges = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            found = f"[{text[:80]}]"
            raise ParseError(f"{found!r} in a host list is not a range such as [01-04,07]")
        ranges.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return ranges
