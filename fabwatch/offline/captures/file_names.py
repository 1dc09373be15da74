"""What people put in the names of saved files: a time, before or after, and a host or port."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

_DATE = re.compile(
    r"(?<![0-9])(20\d\d)[-_.]?([01]\d)[-_.]?([0-3]\d)"
    r"(?:[-_.T ]?([0-2]\d)[-_.:h]?([0-5]\d)(?:[-_.:m]?([0-5]\d))?(Z|\+\d\d:?\d\d)?)?(?![0-9])"
)
_UNIX = re.compile(r"(?<![0-9a-f])(1\d{9})(\d{3})?(?![0-9a-f])")
_EARLY, _LATE = "before|pre|old|start|first|baseline", "after|post|new|end|second|last|now"
_STAGE = re.compile(rf"(?<![a-z])(?:({_EARLY})|({_LATE}))(?![a-z])", re.IGNORECASE)
_SEQUENCE = re.compile(r"(?<![a-z0-9])(?:t|snap|snapshot|sample|run|day)[-_]?\d+(?![a-z])")
_EXTENSION = re.compile(r"(\.(txt|log|out|json|xml|prom|csv|gz))+$")
_DEVICE_OR_HOST = re.compile(
    r"(?<![a-z0-9])(?:mlx\d_|eth|en[opsx]|ib[ps]?|bond|swp|gpu|node|host|dgx|cn|leaf|spine|sw)"
    r"\d[a-z0-9]*",
    re.IGNORECASE,
)


def time_in(path: Path) -> float | None:
    """Find a time in a file's name, or else in its folder's. The default zone is UTC."""
    for name in (path.name, path.parent.name):
        for match in _DATE.finditer(name):
            year, month, day, *clock, zone = match.groups("")
            with suppress(ValueError):
                text = f"{year}-{month}-{day}T{':'.join(x or '00' for x in clock)}{zone}"
                moment = datetime.fromisoformat(text)
                return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        if unix := _UNIX.search(name):
            return float(f"{unix[1]}.{unix[2] or 0}")
    return None


def stage(path: Path) -> int:
    """Return -1 for a name such as "before", 1 for one such as "after", and otherwise 0."""
    match = _STAGE.search(path.name) or _STAGE.search(path.parent.name)
    return 0 if not match else -1 if match[1] else 1


def subject(relative: Path) -> str:
    """Strip times and words such as "before" from a path, leaving what the file is about."""
    text = _EXTENSION.sub("", str(relative))
    for pattern in (_DATE, _UNIX, _STAGE, _SEQUENCE):
        text = pattern.sub("", text)
    if devices_and_hosts(text):
        text = re.sub(r"[-.]\d{1,2}$", "", text)
    return re.sub(r"[-_./ ]{2,}", "-", text).strip("-_./ ")


def devices_and_hosts(text: str) -> tuple[str, ...]:
    return tuple(_DEVICE_OR_HOST.findall(text))
