"""The table of the lines that fabwatch knows, and the rows that a site adds to it."""

import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from typing import Literal, Self

from pydantic import Field, model_validator

from fabwatch.model.log_line import Endpoint, LineType, Origin
from fabwatch.model.settings import Settings

Groups = Mapping[str, str | None]

_GROUPS = (*Endpoint._fields, *(f"peer_{name}" for name in Endpoint._fields), "reason", "code")
# An escape or a class, to be kept, or else the bracket that opens a group with no name.
_UNNAMED_GROUP = re.compile(r"(\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*+\])|\((?!\?)")


@dataclass(frozen=True, slots=True, eq=False)
class Shape:
    """A row of shapes.toml, which explains the fields."""

    match: Callable[[str], Groups | None]
    origin: Origin
    type: LineType | None = None
    tags: re.Pattern[str] | None = None
    family: str = ""
    join: str | None = None
    part: Literal["first", "next", "last"] | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Family:
    words: tuple[str, ...]
    shapes: tuple[Shape, ...]
    is_context: bool = False


class LogShape(Settings):
    """A kind of log line that the site adds. It is tried before those that fabwatch knows."""

    # Text that every such line has. Other lines are skipped without trying `pattern`.
    contains: str = Field(min_length=3)
    # A regular expression (RE2) for the message from its start, with groups such as `port`.
    pattern: str = Field(min_length=1, max_length=2000)
    # What the line says, as the `type` of `inspect --json`, such as `link_down`. Or `ignore`.
    event: str
    origin: Origin = Origin.SWITCH  # Who writes it. A job's pattern may match anywhere in a line.
    tag: str | None = None  # The program that must have logged it, if the line names one.

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.event not in (events := (*LineType, "ignore")):
            raise ValueError(f"unknown event {self.event!r}; the events are {', '.join(events)}")
        try:
            _extract(self.pattern, "")  # Alone, since brackets around it could balance its own.
        except ValueError as error:
            problem = str(error).removeprefix("Invalid regular expression: ")
            raise ValueError(f"pattern is not a regular expression of RE2: {problem}") from None
        for name in re.findall(r"\(\?P?<(\w+)>", self.pattern):
            if name not in _GROUPS:
                raise ValueError(f"unknown group {name!r}; the groups are {', '.join(_GROUPS)}")
        return self

    def family(self) -> Family:
        pattern = self.pattern if self.origin is Origin.JOB else f"^(?:{self.pattern})"
        tag = self.tag or ("kernel" if self.origin is Origin.KERNEL else None)
        shape = Shape(
            partial(_extract, pattern),
            self.origin,
            None if self.event == "ignore" else LineType(self.event),
            re.compile(re.escape(tag)) if tag else None,
        )
        return Family((self.contains,), (shape,))


def _extract(pattern: str, text: str) -> Groups | None:
    """Match with RE2, whose time is linear in the text whatever the pattern."""
    import pyarrow.compute as pc  # Slow to load, and most sites add no shape.

    from fabwatch.util.arrow import texts

    named = _UNNAMED_GROUP.sub(lambda found: found[1] or "(?:", pattern)
    groups: Groups | None = pc.extract_regex(texts([text]), named)[0].as_py()
    return groups


def _groups(find: Callable[[str], re.Match[str] | None], text: str) -> Groups | None:
    return found.groupdict() if (found := find(text)) else None


@cache
def known_families() -> tuple[Family, ...]:
    table = tomllib.loads((files(__package__) / "shapes.toml").read_text(encoding="utf-8"))
    terms, families = table.pop("terms"), []
    for name, family in table.items():
        origin, shapes = Origin(family["origin"]), []
        tags = re.compile(family["tags"]) if "tags" in family else None
        for row in family["shapes"]:
            text = family.get("start", "") + row["pattern"]
            pattern = re.compile(re.sub(r"\{([A-Z_]+)\}", lambda m: terms[m[1]], text), re.ASCII)
            match = partial(_groups, pattern.search if origin is Origin.JOB else pattern.match)
            type = LineType(row["type"]) if "type" in row else None
            shapes.append(
                Shape(match, origin, type, tags, name, family.get("join"), row.get("part"))
            )
        families.append(Family(tuple(family["words"]), tuple(shapes), "context" in family))
    return tuple(families)
