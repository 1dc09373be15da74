"""Parses a YAML list as Prometheus does: scalars such as `no`, `007` and `10:30` stay text."""

from collections.abc import Hashable, Iterator
from typing import Any

import yaml
from yaml.constructor import SafeConstructor
from yaml.reader import ReaderError

from fabwatch.util.errors import ParseError

_MAX_DEPTH = 32  # libyaml's composer recurses in C, where a deep nest would crash the process.
_MAX_SIZE, _NODE_SIZE = 32 << 20, 32  # In characters, with every alias expanded.
_KEPT_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("null", "seq", "map")}


class _TextConstructor(SafeConstructor):
    yaml_constructors = {  # noqa: RUF012
        tag: construct if tag in _KEPT_TAGS else SafeConstructor.construct_scalar
        for tag, construct in SafeConstructor.yaml_constructors.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Refuse a repeated key, as a forgotten dash gives. PyYAML would keep only the last."""
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if (name := str(key.value)) in seen:
                raise ParseError(f"the key {name[:40]!r} is repeated", key.start_mark.line + 1)
            seen.add(name)
        return super().construct_mapping(node, deep)


def parse_yaml_list(text: str) -> Iterator[tuple[int, object]]:
    """Yield each item of the top-level list, with the line on which it starts."""
    try:
        _check_limits(text)
        for document in yaml.compose_all(text, yaml.CSafeLoader):
            items = _TextConstructor().construct_document(document)
            if isinstance(items, list):
                lines = (node.start_mark.line + 1 for node in document.value)
                yield from zip(lines, items, strict=True)
            elif items is not None:
                message = 'expected a list such as [{"targets": ["gpu01:9100"]}]'
                raise ParseError(message, document.start_mark.line + 1)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        last_line = text.rstrip().count("\n") + 1
        raise ParseError(f"not valid YAML or JSON: {error.problem}", min(line, last_line)) from None
    except ReaderError as error:
        raise ParseError(error.reason, text.encode().count(b"\n", 0, error.position) + 1) from None
    except (RecursionError, UnicodeError):
        raise ParseError("the YAML has too many nested merges, or is not UTF-8") from None


def _check_limits(text: str) -> None:
    """Reject deep nesting and runaway aliases from the parser's events, before building nodes."""
    size = 0
    anchor_sizes: dict[str | None, int] = {}
    parents: list[tuple[str | None, int]] = []  # Each open collection's anchor and starting size.
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            anchor_sizes[event.anchor] = _MAX_SIZE  # An alias inside its own anchor never ends.
            parents.append((event.anchor, size))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = parents.pop()
            anchor_sizes[anchor] = size - start
        elif isinstance(event, yaml.ScalarEvent):
            anchor_sizes[event.anchor] = len(event.value)
            size += len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            size += anchor_sizes.get(event.anchor, 0)
        size += _NODE_SIZE
        if size > _MAX_SIZE or len(parents) > _MAX_DEPTH:
            message = "the YAML is nested too deeply, or is too large with its aliases expanded"
            raise ParseError(message, event.start_mark.line + 1 if event.start_mark else None)
