"""Decodes gNMI Notification messages, without importing the protobuf library."""

from contextlib import suppress
from typing import Any

from fabwatch.formats.gnmi.messages import Notification, from_bytes, from_json, joined, path_text
from fabwatch.util.errors import ParseError

_CACHE_SIZE = 200_000
_texts: dict[bytes, str] = {}  # The same paths come in every sample, from every switch.


def parse_notification(message: Any) -> Notification:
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
