"""The output of `mlxlink` and `mstlink`, as JSON or text: the fields of each port in it."""

import re
from dataclasses import dataclass, field
from typing import Any

from fabwatch.formats.infiniband.mlxlink_values import KEYS, MlxlinkField, MlxlinkFields
from fabwatch.formats.json_document import parse_json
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
_DEVICE = re.compile(r"(?:-d|--device)[ =]+([^\s$,]+)|\b(mlx\d_\w+)")
_PORT = re.compile(r"(?:-p|--port)[ =]+([\d/]+)")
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


def recognise(text: str) -> bool:
    return bool(_MARK.search(text) or _NO_RESULT.search(text))


def parse_mlxlink(text: str) -> MlxlinkOutput:
    starts = [match.start() for match in _JSON_START.finditer(text)]
    return _from_json(text, starts) if starts else _from_text(text)


def failures(text: str) -> list[str]:
    return [message.strip()[:200] for message in _ERROR.findall(text)]


def _named_by(line: str) -> PortReading | None:
    if not (device := _DEVICE.search(line)):
        return None
    port = _PORT.search(line)
    return PortReading(device[1] or device[2], port[1] if port else None)


def _from_text(text: str) -> MlxlinkOutput:
    readings: list[PortReading] = []
    for number, whole in enumerate(text.split("\n"), 1):
        line = whole.expandtabs().strip()[:_MAX_LINE]
        if match := _FIELD.search(line):
            if not readings or match[1] in readings[-1].fields:
                readings.append(_named_by(line[: match.start(1)]) or PortReading())
            readings[-1].fields[match[1]] = MlxlinkField(match[2].strip(), number)
        elif "-E-" not in line and (reading := _named_by(line)):
            readings.append(reading)
    return MlxlinkOutput([each for each in readings if each.fields], failures(text))


def _from_json(text: str, starts: list[int]) -> MlxlinkOutput:
    """Parse one or more JSON documents, which may have prompts or headings between them."""
    output, end, line = MlxlinkOutput([], failures(text[: starts[0]])), 0, 1
    for start, limit in zip(starts, [*starts[1:], len(text)], strict=True):
        above = text[end:start]
        line += above.count("\n")
        end = text.rfind("}", start, limit) + 1 or limit
        body = text[start:end]
        try:
            document = parse_json(body)
        except ParseError:
            raise ParseError("the JSON that starts here is broken or cut off", line) from None
        names = filter(None, (_named_by(x[:_MAX_LINE]) for x in reversed(above.split("\n"))))
        reading = next(names, PortReading())
        for section in _object(document, "result", "output").values():
            for key, value in _object(section).items():
                if value is not None and re.fullmatch(_KEY, key):
                    below = body.count("\n", 0, max(body.find(f'"{key}"'), 0))
                    reading.fields[key] = MlxlinkField(_as_printed(value), line + below)
        output.readings += [reading] if reading.fields else []
        status = _object(document, "status")
        if status.get("code") not in (0, "0", None):
            message = str(status.get("message") or f"status {status['code']}")
            output.failures.append(" ".join(message.split())[:200])
        line += body.count("\n")
    return output


def _object(value: object, *path: str) -> dict[str, Any]:
    for key in path:
        value = _object(value).get(key)
    return value if isinstance(value, dict) else {}


def _as_printed(value: object) -> str:
    lanes = _object(value).get("values", value)
    return ",".join(map(str, lanes)) if isinstance(lanes, list) else str(lanes).strip()
