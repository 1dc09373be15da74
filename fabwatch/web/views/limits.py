"""Lists the limits that apply to one link, and where each came from."""

from collections.abc import Iterator
from dataclasses import asdict, is_dataclass
from typing import Any
from weakref import WeakKeyDictionary

from pydantic import BaseModel, BeforeValidator

from fabwatch.model.api import RuleJson
from fabwatch.model.rules.by_link import LinkRules, value_of
from fabwatch.model.rules.overrides import Key, differs_by_link, leaves
from fabwatch.util.units import DAY, HOUR, MINUTE, parse_duration

_UNITS = {"d": DAY, "h": HOUR, "m": MINUTE}
_LISTS: WeakKeyDictionary[LinkRules, dict[tuple[int, ...], list[RuleJson]]] = WeakKeyDictionary()


def limits(rules: LinkRules, port: int) -> list[RuleJson]:
    """List a link's limits. Links that match the same overrides share the list."""
    known, overrides = _LISTS.setdefault(rules, {}), tuple(rules.matching(port))
    if overrides not in known:
        known[overrides] = list(_limits(rules, port))
    return known[overrides]


def _limits(rules: LinkRules, port: int) -> Iterator[RuleJson]:
    """Yield `ignore` if an override sets it, and then each key that can differ by link."""
    own, numbers, ignore = rules.of(port), dict[Key, int](), None
    for number in rules.matching(port):
        override = rules.base.override[number - 1]
        numbers |= dict.fromkeys(override.limits, number)
        ignore = ignore if override.ignore is None else number
    if ignore:
        value = str(rules.ignores((port,))).lower()
        yield {"key": "ignore", "value": value, "source": "override", "override": ignore}
    for key, value in leaves(own):
        if differs_by_link(key) and value is not None:
            is_set = rules.base.is_configured(key)
            yield {
                "key": ".".join(key),
                "value": _field_text(value_of(own, key[:-1]), key[-1]),
                "source": "override" if key in numbers else "config" if is_set else "default",
                "override": numbers.get(key),
            }


def _field_text(section: BaseModel, name: str) -> str:
    """Write a value as the config does, but with no quotes."""
    value, checks = getattr(section, name), type(section).model_fields[name].metadata
    if BeforeValidator(parse_duration) in checks:
        whole = (f"{value / size:g}{x}" for x, size in _UNITS.items() if value and not value % size)
        return next(whole, f"{value:g}s")
    return _text(value)


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, BaseModel):
        return "{" + ", ".join(f"{x} = {_field_text(value, x)}" for x, _ in value) + "}"
    if is_dataclass(value) and not isinstance(value, type):
        return "{" + ", ".join(f"{x} = {y:g}" for x, y in asdict(value).items()) + "}"
    return f"{value:g}"
