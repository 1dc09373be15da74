"""The node name map of infiniband-diags: a GUID and a name on each line."""

import re

from fabwatch.util.errors import ParseError

_ENTRY = re.compile(r'(0[xX][0-9a-fA-F]{1,16})(?:\s++(?:"([^"]*)"|([^#"]*+)))?\s*+(?:#.*)?')


def parse_node_name_map(text: str) -> dict[int, str]:
    names = {}
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.strip()
        if line and not line.startswith("#"):
            match = _ENTRY.fullmatch(line)
            if not match:
                raise ParseError(f'expected 0xGUID "name", got {line[:80]!r}', number)
            if name := (match[2] or match[3] or "").strip():
                names[int(match[1], 16)] = name
    return names
