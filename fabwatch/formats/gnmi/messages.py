"""Paths, values and notifications, in one form whichever way they were encoded.

A path is text with no origin, module prefixes or leading slash, and with its keys in order:
`interfaces/interface[name=Ethernet1]/state/oper-status`.
"""

import re
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from fabwatch.formats.json_document import parse_json
from fabwatch.util.errors import ParseError

_MAX_PATH = 2000
_ORIGIN = re.compile(r"([\w.-]+):(?=/)")
_ELEMENT = re.compile(r"([^/\[\]]*+)((?:\[[^=\]]++=[^\]]*+\])*+)(?:/|\Z)")
_KEY = re.compile(r"\[([^=\]]+)=([^\]]*)\]")

Element = tuple[str, Mapping[str, str]]
_CACHE_SIZE = 200_000
_texts: dict[bytes, str] = {}  # The same paths come in every sample, from every switch.


class Notification(NamedTuple):
    updates: list[tuple[str, Any]]  # A value is a leaf's, or a JSON subtree.
    deletes: list[str]
    time: float | None = None  # By the switch's clock, when the value last changed.
    source: str | None = None


def split_path(text: str) -> tuple[str, list[Element]]:
    """Split `origin:/module:name[key=value]/name` into its origin and elements."""
    origin = _ORIGIN.match(text)
    rest = text[origin.end() if origin else 0 :].lstrip("/")
    elements: list[Element] = []
    at = 0
    while at < len(rest):
        if len(rest) > _MAX_PATH or not (element := _ELEMENT.match(rest, at)):
            raise ParseError(f"not a gNMI path: {text[:80]!r}")
        elements.append((element[1], dict(_KEY.findall(element[2]))))
        at = element.end()
    return origin[1] if origin else "", elements


def path_text(elements: Iterable[Element]) -> str:
    return "/".join(
        bare(name) + _keys_text(keys) if keys else bare(name)
        for name, keys in elements
        if name or keys  # Junos puts keys on elements with no name.
    )


def joined(prefix: str, path: str) -> str:
    return f"{prefix}/{path}" if prefix and path else prefix or path


def bare(name: str) -> str:
    """Remove the YANG module prefix from a name."""
    return name.rpartition(":")[2]


def from_json(data: bytes) -> Any:
    return parse_json(data) if data.strip() else None


def from_bytes(data: bytes) -> float | None:
    """Decode OpenConfig's ieeefloat32, which Junos uses for optical power."""
    return struct.unpack(">f", data)[0] if len(data) == 4 else None


def leaves(path: str, value: Any, key_names: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Flatten a JSON subtree into paths and values. `key_names` are the members that key lists."""
    pending = [(path, value)]
    while pending:
        path, value = pending.pop()
        if len(path) > _MAX_PATH:
            continue
        if isinstance(value, dict):
            pending += [(joined(path, bare(name)), inner) for name, inner in value.items()]
        elif isinstance(value, list) and any(isinstance(entry, dict) for entry in value):
            for entry in value:
                if isinstance(entry, dict):
                    keys = {
                        name: str(key)
                        for name, key in entry.items()
                        if bare(name) in key_names and isinstance(key, str | int)
                    }
                    pending.append((path + _keys_text(keys), entry))
        elif value is not None:
            yield path, value


def _keys_text(keys: Mapping[str, str]) -> str:
    return "".join(f"[{bare(name)}={keys[name].replace(']', ')')}]" for name in sorted(keys))


def parse_notification(message: Any) -> Notification:
    """Decode a protobuf Notification, without importing the protobuf library."""
    prefix = _path(message.prefix)
    updates = []
    for update in message.update:
        with suppress(ParseError):  # One bad value must not lose the others.
            updates.append((joined(prefix, _path(update.path)), _value(update.val)))
    deletes = [joined(prefix, _path(path)) for path in message.delete]
    return Notification(updates, deletes)


def _path(path: Any) -> str:
    wire = path.SerializeToString()
    text = _texts.get(wire)
    if text is None:
        if len(_texts) > _CACHE_SIZE:
            _texts.clear()
        text = _texts[wire] = path_text((each.name, each.key) for each in path.elem)
    return text


def _value(typed: Any) -> Any:
    match kind := typed.WhichOneof("value"):
        case "uint_val" | "string_val" | "double_val" | "float_val" | "int_val" | "bool_val":
            return getattr(typed, kind)
        case "json_val" | "json_ietf_val":
            return from_json(getattr(typed, kind))
        case "ascii_val":
            return typed.ascii_val
        case "decimal_val":
            return f"{typed.decimal_val.digits}e-{typed.decimal_val.precision}"
        case "leaflist_val":
            return [_value(each) for each in typed.leaflist_val.element]
        case "bytes_val":
            return from_bytes(typed.bytes_val)
    return None
