"""Prometheus's file_sd lists of targets: JSON, or the plain YAML that they are usually in."""

import re
from typing import Any

from pydantic import Field

from fabwatch.formats.json_document import Record, check, parse_json
from fabwatch.formats.targets import MAX_TARGETS, Target, parse_targets
from fabwatch.util.errors import ParseError

_COMMENT = re.compile(r"""("[^"]*+"|'[^']*+')|(?:^|\s)#.*""")
_KEY = re.compile(r"""["']?([\w./-]++)["']?:(?:\s++|$)(.*)""")
_LABEL = re.compile(r"""(__scheme__|__metrics_path__)["']?:\s++["']?([^\s,"'}]++)""")
_SCALAR = re.compile(r""""([^"]*+)"|'([^']*+)'|([^\s,"'\[\]{}]++)""")


class _Group(Record):
    targets: list[str] = Field(default_factory=list)
    labels: dict[str, Any] = Field(default_factory=dict)


def parse_file_sd(text: str, default_port: int) -> list[Target]:
    groups = parse_json(text) if text.lstrip().startswith(("[", "{")) else _parse_yaml(text)
    if not isinstance(groups, list):
        raise ParseError('expected a list such as [{"targets": ["gpu01:9100"]}]', 1)
    targets: list[Target] = []
    for group in (check(_Group, each) for each in groups):
        scheme, path = group.labels.get("__scheme__"), group.labels.get("__metrics_path__")
        for entry in group.targets:
            targets += [
                each._replace(
                    scheme=each.scheme or ("https" if scheme == "https" else None),
                    path=each.path or (f"/{str(path).lstrip('/')}" if path else None),
                )
                for each in parse_targets(entry, default_port)
            ]
            if len(targets) > MAX_TARGETS:
                raise ParseError(f"more than {MAX_TARGETS:,} targets")
    return targets


def _parse_yaml(text: str) -> list[dict[str, Any]]:
    groups: list[dict[str, Any]] = []
    section, depth, open_since = "", None, 0
    for number, raw in enumerate(text.split("\n"), 1):
        line = _COMMENT.sub(lambda found: found[1] or "", raw).rstrip()
        indent, item = len(line) - len(line.lstrip()), line.lstrip()
        if item in ("", "---", "..."):
            continue
        if not open_since and f"{item} ".startswith("- ") and depth in (None, indent):
            groups.append({"targets": [], "labels": {}})
            section, depth, item = "", indent, item[1:].strip()
        key = _KEY.fullmatch(item)
        if groups and key and key[1] in ("targets", "labels"):
            section, item = key[1], key[2]
        if not item:
            continue
        if section == "labels":
            groups[-1]["labels"] |= dict(_LABEL.findall(item))
        elif section == "targets" and item.startswith("- "):
            groups[-1]["targets"].append(item[2:].strip().strip("\"'"))
        elif section == "targets" and (open_since or item.startswith("[")):
            groups[-1]["targets"] += map("".join, _SCALAR.findall(item))
            open_since = 0 if item.endswith("]") else open_since or number
        else:
            raise ParseError("expected '- targets:' and a list; write other YAML as JSON", number)
    if open_since:
        raise ParseError("this list is never closed", open_since)
    return groups
