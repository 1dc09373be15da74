"""Saved gNMI replies: gnmic's `json` and `event` formats, and protobuf's own JSON."""

import base64
import json
import re
from collections.abc import Iterator
from typing import Any

from fabwatch.formats.gnmi.messages import (
    Notification,
    bare,
    from_bytes,
    from_json,
    joined,
    path_text,
    split_path,
)
from fabwatch.util.errors import ParseError

MARK = re.compile(
    r'"updates"\s*:\s*\[\s*\{\s*"Path"'
    r'|"elem"\s*:\s*\[\s*\{\s*"(?:name|key)"'
    r'|"values"\s*:\s*\{\s*"(?:[\w-]+:)?/?[\w:-]+/'
)
# A prompt, a log line or gnmic's exit message may come between documents.
_DOCUMENT = re.compile(r'^[ \t]*+(?=\{\s*+["}]|\[\s*+\{)', re.MULTILINE)
_NEXT_DOCUMENT = re.compile(r"[ \t,]*+(?=\{)")
_NANOSECOND = 1e-9


def parse_saved(text: str) -> list[Notification]:
    found: list[Notification] = []
    decoder, end = json.JSONDecoder(strict=False), 0
    while start := _NEXT_DOCUMENT.match(text, end) or _DOCUMENT.search(text, end):
        try:
            document, end = decoder.raw_decode(text, start.end())
            found += _notifications(document)
        except json.JSONDecodeError as error:
            raise ParseError(f"broken or cut-off JSON: {error.msg}", error.lineno) from None
        except (ParseError, ArithmeticError, AttributeError, RecursionError, TypeError, ValueError):
            line = text.count("\n", 0, start.end()) + 1
            raise ParseError("the JSON that starts here is not a gNMI reply", line) from None
    if not found:
        raise ParseError("no gNMI notification: the start of the JSON may be cut off", 1)
    return found


def _notifications(document: Any) -> Iterator[Notification]:
    if isinstance(document, list):
        for each in document:
            yield from _notifications(each)
    elif isinstance(document.get("update"), dict):
        yield _protobuf(document["update"])
    elif "notification" in document:
        yield from _notifications(document["notification"])
    elif "update" in document or "delete" in document:
        yield _protobuf(document)
    elif "tags" in document or "values" in document:
        yield _event(document)
    elif "updates" in document or "deletes" in document:
        yield _gnmic(document)


def _gnmic(message: dict[str, Any]) -> Notification:
    prefix = _text_path(message.get("prefix", ""))
    updates = [
        (joined(prefix, _text_path(update.get("Path", ""))), value)
        for update in message.get("updates") or ()
        for value in (update.get("values") or {}).values()
    ]
    deletes = [joined(prefix, _text_path(path)) for path in message.get("deletes") or ()]
    return Notification(updates, deletes, _time(message), _source(message))


def _event(message: dict[str, Any]) -> Notification:
    """Parse gnmic's event format, whose keys are tags such as `interface_name`."""
    tags, updates = message.get("tags") or {}, []
    for path, value in (message.get("values") or {}).items():
        names = [bare(name) for name, _ in split_path(path)[1]]
        updates.append((path_text((name, _keys_of(name, tags)) for name in names), value))
    return Notification(updates, [], _time(message), _source(tags))


def _keys_of(element: str, tags: dict[str, Any]) -> dict[str, str]:
    stem = f"{element}_"
    return {tag.removeprefix(stem): str(key) for tag, key in tags.items() if tag.startswith(stem)}


def _protobuf(message: dict[str, Any]) -> Notification:
    prefix = message.get("prefix", {})
    start = _element_path(prefix)
    updates = [
        (joined(start, _element_path(update.get("path", {}))), _value(update.get("val", {})))
        for update in message.get("update", ())
    ]
    deletes = [joined(start, _element_path(path)) for path in message.get("delete", ())]
    return Notification(updates, deletes, _time(message), _source(prefix, "target"))


def _text_path(text: str) -> str:
    return path_text(split_path(text)[1])


def _element_path(path: dict[str, Any]) -> str:
    return path_text((each.get("name", ""), each.get("key", {})) for each in path.get("elem", ()))


def _value(typed: dict[str, Any]) -> Any:
    if not typed:
        return None
    kind, value = next(iter(typed.items()))
    match kind.replace("_", "").lower():
        case "jsonval" | "jsonietfval":
            return from_json(base64.b64decode(value)) if isinstance(value, str) else value
        case "bytesval":
            return from_bytes(base64.b64decode(value))
        case "decimalval":
            return f"{value.get('digits', 0)}e-{value.get('precision', 0)}"
        case "leaflistval":
            return [_value(each) for each in value.get("element", ())]
    return value


def _time(message: dict[str, Any]) -> float | None:
    seconds = int(message.get("timestamp", 0)) * _NANOSECOND
    return seconds if 1e8 < seconds < 1e11 else None


def _source(fields: dict[str, Any], key: str = "source") -> str | None:
    return str(fields.get(key) or "") or None
