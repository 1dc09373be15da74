"""Writes the tables of docs/configure.md from the settings classes.

A key's meaning is the comment after its field or, where that has no room, on the line above. It is
read from the source, so that the daemon pays nothing for it.
"""

import ast
import inspect
import json
import re
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Literal, get_args, get_origin

from fabwatch.config.schema import Config
from fabwatch.model.address import Address
from fabwatch.model.rules import Rules
from fabwatch.model.settings import Settings
from fabwatch.store.history.settings import HistorySettings
from fabwatch.util.units import DAY, HOUR, MINUTE, parse_duration

PAGE = Path(__file__).parents[2] / "docs/configure.md"

_OPENING = "<!-- generated: keys -->\n"
_DURATIONS = {"d": DAY, "h": HOUR, "m": MINUTE, "s": 1, "ms": 0.001}
_SIZES = {"GiB": 2**30, "MiB": 2**20, "B": 1}


def updated(page):
    before, rest = page.split(_OPENING)
    blocks = ["## Top-level keys", _table(_rows(Config)), *_sections(Config)]
    return before + _OPENING + "\n\n".join(blocks) + "\n" + rest[rest.index("<!-- end -->") :]


def _sections(model, within=""):
    for key, field in model.model_fields.items():
        types = _settings_in(field.annotation)
        if not types or types == [Rules]:  # The rules' own files explain them.
            continue
        is_list = get_origin(field.annotation) is tuple
        title = f"`[[{within}{key}]]`" if is_list else f"`[{within}{key}]`"
        yield f"{'###' if within else '##'} {title}"
        yield _meaning(model, key)
        if len(types) > 1:
            yield from _by_type(key, title, types)
        else:
            yield _table(_rows(types[0]))
            yield from _sections(types[0], f"{within}{key}.")


def _by_type(key, title, types):
    named = {get_args(each.model_fields["type"].annotation)[0]: each for each in types}
    kinds = (f"| `{name}` | {_meaning(each, 'type')} |" for name, each in named.items())
    yield "\n".join(["| `type` | Is |", "|---|---|", *kinds])
    shared = [row for row in _rows(types[0]) if all(row in _rows(each) for each in types)]
    yield from ("Every type takes:", _table(shared))
    alike = {}
    for name, each in named.items():
        alike.setdefault(_table(x for x in _rows(each) if x not in shared), []).append(name)
    for table, names in alike.items():
        yield from (f"### {title} {', '.join(names)}", table)
        yield from _sections(named[names[0]], f"{key}.")


def _settings_in(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, Settings):
        return [annotation]
    return [found for part in get_args(annotation) for found in _settings_in(part)]


def _table(rows):
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows])


def _rows(model):
    return [
        f"| `{key}` | {_default(model, key)} | {_meaning(model, key)}{_choices(field)} |"
        for key, field in model.model_fields.items()
        if key != "type" and not _settings_in(field.annotation)
    ]


def _default(model, key):
    field = model.model_fields[key]
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if any(getattr(each, "func", None) is parse_duration for each in field.metadata):
        value = _in_largest(_DURATIONS, value)
    elif (model, key) == (HistorySettings, "budget"):
        value = _in_largest(_SIZES, value)
    elif isinstance(value, Address | Path):
        value = str(value)
    return "" if value is None else f"`{json.dumps(value)}`"


def _in_largest(units, value):
    whole = (f"{value / size:.0f}{unit}" for unit, size in units.items() if value / size % 1 == 0)
    return next(whole) if value else 0


def _choices(field):
    kind = field.annotation
    choices = get_args(kind) if get_origin(kind) is Literal else ()
    choices = [each.value for each in kind] if isinstance(kind, type(Enum)) else choices
    return f" One of {', '.join(f'`{each}`' for each in choices)}." if choices else ""


def _meaning(model, key):
    owner = next(each for each in model.__mro__ if key in inspect.get_annotations(each))
    comment = _comments(owner)[key]
    assert comment, f"say in a comment what {owner.__name__}.{key} means"
    return comment[1]


@cache
def _comments(model):
    lines = inspect.getsource(model).splitlines()
    return {
        field.target.id: re.fullmatch(
            r"  # (.+)", lines[field.end_lineno - 1][field.end_col_offset :]
        )
        or re.fullmatch(r" +# (.+)", lines[field.lineno - 2])
        for field in ast.parse("\n".join(lines)).body[0].body
        if isinstance(field, ast.AnnAssign)
    }


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
