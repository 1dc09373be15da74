"""The output of `ibqueryerrors`, with or without `--counters`."""

import re
from dataclasses import dataclass, field, replace

from fabwatch.model.catalogue import Spelling, lookup
from fabwatch.model.errors import ParseError

ALL_PORTS = 255

_PORT = re.compile(r"GUID 0x([0-9a-fA-F]{1,16}) port (\d{1,3}|ALL):(.*)")
_VALUE = re.compile(r"\[(\w+) == (\d{1,20})( \([^)]*\))?\]")
_FAILURE = re.compile(r"query failed on .*, Lid (\d{1,5}) port (\d{1,3})")
_FAILURES = re.compile(r"(\d{1,9}) PMA query failures")


@dataclass(slots=True)
class Report:
    """Without `--counters` it lists only what is not zero, so absence needs `failed` to be read."""

    # By GUID and port. For an adapter, that is its port GUID, or its node GUID with `--counters`.
    ports: dict[tuple[int, int], list[tuple[Spelling, int]]] = field(default_factory=dict)
    failed: set[tuple[int, int]] = field(default_factory=set)  # By LID and port, or ALL_PORTS.


def parse_ibqueryerrors(stdout: str, stderr: str) -> Report:
    report = Report()
    for number, line in enumerate(stdout.split("\n"), 1):
        match = _PORT.search(line)
        if match and match[2] != "ALL":  # The switch's own sum would count everything twice.
            if _VALUE.sub("", match[3]).strip():
                raise ParseError(f"cannot read {line.strip()[:80]!r}", number)
            values = report.ports.setdefault((int(match[1], 16), int(match[2])), [])
            for name, value, suffix in _VALUE.findall(match[3]):
                if spelling := lookup(name):
                    # Only 64-bit counters have the suffix, but for traffic, which always has it.
                    wide = suffix and spelling.bits < 32
                    values.append((replace(spelling, bits=64) if wide else spelling, int(value)))
    if "## Summary" not in stdout:
        raise ParseError("there is no summary, so the scan did not finish")
    failures = _FAILURE.findall(stderr)
    if (counted := _FAILURES.search(stdout)) and int(counted[1]) > len(failures):
        raise ParseError(f"{counted[1]} queries failed, and it does not say which")
    report.failed = {(int(lid), int(port)) for lid, port in failures}
    return report
