"""Parses Prometheus's file_sd lists of targets, in JSON or YAML."""

from collections.abc import Iterator
from contextlib import suppress

from pydantic import Field

from fabwatch.formats.json_document import Record, check, parse_json
from fabwatch.formats.targets import MAX_TARGETS, Target, parse_targets
from fabwatch.formats.text import at_line
from fabwatch.util.errors import ParseError


class _Labels(Record):
    scheme: str = Field("", alias="__scheme__")
    path: str = Field("", alias="__metrics_path__")


class _TargetGroup(Record):
    targets: list[str] = Field(default_factory=list)
    labels: _Labels = Field(default_factory=_Labels)


def parse_file_sd(text: str, default_port: int) -> list[Target]:
    targets: list[Target] = []
    for line, item in _items(text):
        with at_line(line):
            for target in _targets(check(_TargetGroup, item, "a group"), default_port):
                targets.append(target)
                if len(targets) > MAX_TARGETS:
                    raise ParseError(f"more than {MAX_TARGETS:,} targets")
    return targets


def _items(text: str) -> list[tuple[int | None, object]]:
    """Return the items of the top-level list, with their line numbers if it is YAML."""
    with suppress(ParseError):
        if isinstance(items := parse_json(text), list):
            return [(None, item) for item in items]
    from fabwatch.formats.prometheus.yaml_list import parse_yaml_list  # Slow to import.

    return list(parse_yaml_list(text))


def _targets(group: _TargetGroup, default_port: int) -> Iterator[Target]:
    scheme = "https" if group.labels.scheme == "https" else None
    path = f"/{group.labels.path.lstrip('/')}" if group.labels.path else None
    for entry in group.targets:
        for target in parse_targets(entry, default_port):
            yield target._replace(scheme=target.scheme or scheme, path=target.path or path)
