"""Finds the shape of one line."""

import re
from collections.abc import Sequence
from datetime import tzinfo
from itertools import pairwise

from fabwatch.formats.logs.fields import build_lines
from fabwatch.formats.logs.prefixes import Record, read_records
from fabwatch.formats.logs.shapes import Family, Groups, Shape
from fabwatch.formats.logs.times import time_in
from fabwatch.formats.text import without_escapes
from fabwatch.model.log_line import LogLine, Origin

Found = list[tuple[LogLine, Shape, object]]  # Each with what the lines of its event share.

_NCCL = re.compile(r"(?:\[\d[\d .:T-]{9,30}\] |(?<![\w.-]))[\w.-]++:\d+:\d+ \[-?\d+\] ", re.ASCII)
_JUNK = "\0\ufeff\ufffd \t"  # copytruncate leaves NULs at the start of a file.


class Matcher:
    def __init__(self, families: Sequence[Family], job: bool, zone: tzinfo | None) -> None:
        self._words = [(word, family) for family in families for word in family.words]
        self._job, self._zone = job, zone

    def read(self, data: bytes, is_cut: bool, now: float) -> Found:
        """Read a line. If its start `is_cut` off, only a job's shapes can match it."""
        text = without_escapes(data.decode(errors="replace")).strip(_JUNK)
        records = [Record(text, text)] if is_cut else list(read_records(text, now, self._zone))
        whole = records[0]
        is_nccl = " NCCL WARN " in whole.message
        starts = [each.start() for each in _NCCL.finditer(whole.message)] if is_nccl else []
        if not any(starts):
            return self._match(records, is_cut, now)
        # NCCL's threads write with no regard for what else is on the line.
        found: Found = []
        for start, end in pairwise([*starts, None]):
            record = next(read_records(whole.message[start:end], now, self._zone))
            record.time = whole.time or record.time
            found += self._match([record], True, now)
        return found

    def _match(self, records: list[Record], only_jobs: bool, now: float) -> Found:
        """Give a line, as read without a tag and with one, to the first shape that takes it."""
        text = records[0].text
        families = dict.fromkeys([family for word, family in self._words if word in text])
        for shape in (shape for family in families for shape in family.shapes):
            if shape.origin is Origin.JOB:
                readings = records[:1]
            else:
                readings = [] if only_jobs else records[::-1]
            for record in readings:
                if shape.tags and record.tag and not shape.tags.fullmatch(record.tag):
                    continue
                if (groups := shape.match(record.message)) is not None:
                    return self._found(shape, record, groups, now)
        return []

    def _found(self, shape: Shape, record: Record, groups: Groups, now: float) -> Found:
        record.is_users |= self._job
        if record.time is None and (stamp := groups.get("stamp")):
            record.time = time_in(stamp, now, self._zone)
        found: Found = []
        for line in build_lines(shape, record, groups):
            which = line.at.pci if shape.join == "pci" else groups.get(shape.join or "")
            found.append((line, shape, (shape.family, line.origin, line.at.node, which)))
        return found
