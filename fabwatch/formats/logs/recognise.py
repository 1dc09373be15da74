"""Tells a log from a table or a tool's output, even if none of its lines is about a link."""

import io
import re
from collections.abc import Sequence

from fabwatch.formats.logs.prefixes import read_records
from fabwatch.formats.logs.scanner import Scanner
from fabwatch.formats.logs.shapes import LogShape

_LINES = 200
_NOW = 2e9  # Any time will do, since only whether a line has one matters.
_JOB = re.compile(
    r" NCCL (?:INFO|WARN) |^NCCL version \d| UCX +(?:ERROR|WARN|INFO|DIAG) |^slurmstepd[\w.-]*: "
    r"|^srun: |^Traceback \(most recent call last\)|^\[rank\d+\]:",
    re.MULTILINE,
)
_HOST = re.compile(
    r"^(?:mlx5_core \w+:|NVRM: |-- (?:No entries|Logs begin|Journal begins))", re.MULTILINE
)
_ROW = re.compile(r'[,;\t|"]|$')


def is_job_output(start: str) -> bool:
    return bool(_JOB.search(start))


def recognise(start: str, shapes: Sequence[LogShape] = ()) -> bool:
    """Say whether the start of a file is a log's. Ask the other formats first."""
    stream = io.BytesIO(start.encode(errors="replace"))
    if is_job_output(start) or _HOST.search(start) or any(Scanner(shapes).scan(stream, _NOW)):
        return True
    lines = [line[:8192] for line in start.split("\n", _LINES)[:_LINES] if line.strip()]
    return 2 * sum(map(_is_stamped, lines)) > len(lines)


def _is_stamped(line: str) -> bool:
    record = next(read_records(line, _NOW, None))
    return (record.time, record.uptime) != (None, None) and not _ROW.match(record.message)
