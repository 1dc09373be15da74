"""Slurm host lists, such as `node[001-004,010],login1`."""

import itertools
import math
import re

from fabwatch.model.errors import ParseError

MOST_HOSTS = 1_000_000

_ITEM = re.compile(r"(?:[^,\s\[\]]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


def expand(text: str) -> tuple[str, ...]:
    if _ITEM.sub("", text).replace(",", "").strip():
        raise ParseError(f"unbalanced brackets in the host list {text[:80]!r}")
    hosts: list[str] = []
    for item in _ITEM.findall(text):
        pieces = re.split(r"\[(.*?)\]", item, flags=re.DOTALL)
        groups = [_ranges(piece) for piece in pieces[1::2]]
        size = math.prod(sum(len(numbers) for numbers, _ in group) for group in groups)
        if len(hosts) + size > MOST_HOSTS:
            raise ParseError(f"the host list {text[:80]!r} names more than {MOST_HOSTS:,} hosts")
        choices = [[piece] for piece in pieces]
        choices[1::2] = [
            [f"{number:0{width}}" for numbers, width in group for number in numbers]
            for group in groups
        ]
        hosts += map("".join, itertools.product(*choices))
    return tuple(dict.fromkeys(hosts))


def _ranges(text: str) -> list[tuple[range, int]]:
    ranges = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ParseError(f"[{text[:80]}] in a host list is not a range such as [01-04,07]")
        ranges.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return ranges
