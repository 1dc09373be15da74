"""Reports are made from the API's JSON, so that a daemon and a trace give the same."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

Document = Mapping[str, Any]


def seconds(iso_time: str) -> float:
    return datetime.fromisoformat(iso_time).timestamp()


def link_name(ports: Iterable[Document]) -> str:
    return " ↔ ".join(map("{node}:{port}".format_map, ports))
