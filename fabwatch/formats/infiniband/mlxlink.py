"""The output of `mlxlink` and `mstlink`, as JSON or text: the fields of each port in it."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fabwatch.formats.infiniband.mlxlink_headings import Target, names_a_port, targets
from fabwatch.formats.infiniband.mlxlink_values import FACTS, KEYS, MlxlinkField, MlxlinkFields
from fabwatch.formats.json_document import parse_json
from fabwatch.formats.shell import join_continued
from fabwatch.util.errors import ParseError

_MARK = re.compile(
    r"Operational Info|PCIe Operational|Physical Counters and BER Info|Histogram of FEC Errors"
    r"|(?:Raw|Effective) Physical (?:BER|Errors)|Rx Power Current \[dBm\]"
    r"|Module Info\s+-{5}"
)
_JSON_START = re.compile(r'\{\s*"(?:result|status)"\s*:')
_NO_RESULT = re.compile(r'\{\s*"result"\s*:\s*null\s*,\s*"status"\s*:\s*\{\s*"code"')
_KEY = "|".join([*map(re.escape, KEYS), r"Bin \d{1,2}"])
# A key starts its line, or follows the prefix that a log or a loop put there.
_FIELD = re.compile(rf"(?:^|[:\]] |\d\dZ? ) {{0,8}}({_KEY}) {{0,60}}:(.*)")
_ERROR = re.compile(r"-E- *(.+)")
_MAX_LINE = 1000


@dataclass(slots=True)
class PortReading:
    """One port's fields. The tool does not name the port, but a prompt or heading above may."""

    device: str | None = None
    port: str | None = None
    fields: MlxlinkFields = field(default_factory=dict)


@dataclass(slots=True)
class MlxlinkOutput:
    readings: list[PortReading]
    failures: list[str]  # The tool's error messages. It may still have read other values.
    unmatched: int = 0  # Readings of a command that asked for more ports than answered.


@dataclass(slots=True)
class _Run:
    above: list[str]  # The lines since the last run's values.
    fields: MlxlinkFields = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)


def recognise(text: str) -> bool:
    return bool(_MARK.search(text) or _NO_RESULT.search(text))


def parse_mlxlink(text: str) -> MlxlinkOutput:
    """Parse every run in the text. Runs on one port, such as with -c and with -m, are joined."""
    runs, failed = list(_runs(join_continued(text))), []
    ports: dict[Target | int, PortReading] = {}
    reading, seen = PortReading(), Counter[Target]()
    named = targets([x.above for x in runs])
    for at, (target, run) in enumerate(zip(named, runs, strict=True)):
        failed += failures("\n".join(run.above)) + run.failures
        if run.fields.keys() <= set(FACTS):
            continue
        if target is None:
            ports[at] = reading = PortReading(fields=run.fields)
            continue
        if target in ports and _repeats(ports[target], run):
            # It may be another host's port of the same name, so it replaces nothing.
            seen[target] += 1
            target = Target(
                target.device, "/".join(filter(None, (target.port, f"run{seen[target] + 1}")))
            )
        is_new = not run.fields.keys() <= reading.fields.keys()
        # With no heading, a run may have asked the port above for other values.
        if target.device or not (reading.device and is_new) or _repeats(reading, run):
            reading = ports.setdefault(target if target.device else at, PortReading(*target))
        reading.fields |= run.fields
    return MlxlinkOutput(list(ports.values()), failed, named.count(None))


def _repeats(reading: PortReading, run: _Run) -> bool:
    """Tell whether they share more than the port's state, which every run prints."""
    return any(re.search("Error|BER|Counter|Vendor", x) for x in run.fields if x in reading.fields)


def failures(text: str) -> list[str]:
    return [message.strip()[:200] for message in _ERROR.findall(text)]


def _runs(text: str) -> Iterator[_Run]:
    """Yield each run of the tool, as text or as JSON. The last may have only lines above it."""
    starts = [match.start() for match in _JSON_START.finditer(text)]
    end, line = 0, 1
    for start, limit in zip([*starts, len(text)], [*starts[1:], *[len(text)] * 2], strict=False):
        *whole, last = _from_text(text[end:start], line)
        yield from whole
        line += text.count("\n", end, start)
        if start == len(text):
            yield last
        else:
            end = text.rfind("}", start, limit) + 1 or limit
            yield _from_json(text[start:end], line, last.above)
            line += text.count("\n", start, end)


def _from_text(text: str, first: int) -> Iterator[_Run]:
    """Yield the runs, and then the lines that follow the last."""
    run, between = _Run([]), list[str]()
    for number, whole in enumerate(text.split("\n"), first):
        line = whole.expandtabs().strip()[:_MAX_LINE]
        if not (match := _FIELD.search(line)) or match[1] in FACTS:
            # Other tools print these keys too, so they never start a run.
            if match and run.fields and not any(map(names_a_port, between)):
                run.fields.setdefault(match[1], MlxlinkField(match[2].strip(), number))
            between.append(line)
            continue
        prefix = line[: match.start(1)]
        if not run.fields or match[1] in run.fields or any(map(names_a_port, between)):
            if run.fields:
                yield run
            run = _Run([*between, prefix])
        else:
            run.failures += failures("\n".join(between))
        run.fields[match[1]], between = MlxlinkField(match[2].strip(), number), []
    if run.fields:
        yield run
    yield _Run(between)


def _from_json(body: str, line: int, above: list[str]) -> _Run:
    try:
        document = parse_json(body)
    except ParseError:
        raise ParseError("the JSON that starts here is broken or cut off", line) from None
    run = _Run(above)
    for section in _object(document, "result", "output").values():
        for key, value in _object(section).items():
            if value is not None and re.fullmatch(_KEY, key):
                below = body.count("\n", 0, max(body.find(f'"{key}"'), 0))
                run.fields[key] = MlxlinkField(_as_printed(value), line + below)
    status = _object(document, "status")
    if status.get("code") not in (0, "0", None):
        message = str(status.get("message") or f"status {status['code']}")
        run.failures.append(" ".join(message.split())[:200])
    return run


def _object(value: object, *path: str) -> dict[str, Any]:
    for key in path:
        value = _object(value).get(key)
    return value if isinstance(value, dict) else {}


def _as_printed(value: object) -> str:
    lanes = _object(value).get("values", value)
    return ",".join(map(str, lanes)) if isinstance(lanes, list) else str(lanes).strip()
