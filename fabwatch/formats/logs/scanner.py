"""Is fed a log's bytes in chunks of any size, and returns the lines that it recognises."""

import codecs
import re
from collections.abc import Iterator, Sequence
from datetime import tzinfo
from itertools import pairwise
from typing import IO

from fabwatch.formats.logs.events import Joiner
from fabwatch.formats.logs.fields import build_lines
from fabwatch.formats.logs.prefixes import Record, read_records
from fabwatch.formats.logs.shapes import Groups, LogShape, Shape, known_families
from fabwatch.formats.logs.times import time_in
from fabwatch.formats.logs.words import WordFinder
from fabwatch.formats.text import without_escapes
from fabwatch.model.log_line import LogLine, Origin

CHUNK_BYTES = 1 << 18  # The fastest to feed, since the work on it stays in the CPU's cache.
_REACH = 8192  # Bytes that are read before a word and after it, however long its line.
_PREFIX = 400  # What is read before it in a line that is longer.
_LINE_END = re.compile(rb"[\r\n]")  # A progress bar ends its lines with a carriage return.
_NCCL = re.compile(r"(?:\[\d[\d .:T-]{9,30}\] |(?<![\w.-]))[\w.-]++:\d+:\d+ \[-?\d+\] ", re.ASCII)
_JUNK = "\0\ufeff\ufffd \t"  # copytruncate leaves NULs at the start of a file.


class Scanner:
    def __init__(
        self,
        shapes: Sequence[LogShape] = (),
        *,
        job: bool = False,
        context: bool = False,
        zone: tzinfo | None = None,
    ) -> None:
        """Look for a site's `shapes` too. A time with no zone is in `zone`, or else local.

        With `job`, every line's origin is a job. With `context`, the types in `CONTEXT` come too.
        """
        known = (family for family in known_families() if context or not family.is_context)
        self._families = (*(shape.family() for shape in shapes), *known)
        self._words = [
            (word, place) for place, family in enumerate(self._families) for word in family.words
        ]
        self._finder = WordFinder({word.encode() for word, _ in self._words})
        self._job, self._zone = job, zone
        self._joiner = Joiner()
        self._rest = b""
        self._done = 0  # How much of `_rest` is kept only as the context of what follows.

    @property
    def unfinished(self) -> int:
        """How many of the bytes fed are in a line that has not ended, and are still unread."""
        return max(0, len(self._rest) - self._done)

    def feed(self, data: bytes, now: float) -> list[LogLine]:
        """Return the events that `data` completes. `now` gives a year to times that lack one."""
        block = self._rest + data
        end = keep = _line_start(block, 0, len(block))
        if len(block) - end > 3 * _REACH:
            end, keep = len(block) - _REACH, len(block) - 2 * _REACH
        done = self._done
        for hit in self._finder.find(block):
            if done <= hit < end:
                start = _line_start(block, max(0, hit - _REACH), hit)
                stop = _LINE_END.search(block, hit, hit + _REACH)
                done = stop.start() if stop else hit + _REACH
                is_cut = not start and hit >= _REACH
                self._read(block[hit - _PREFIX if is_cut else start : done], is_cut, now)
        self._rest, self._done = block[keep:], max(done, end) - keep
        return self._joiner.take()

    def flush(self) -> list[LogLine]:
        """Return the events that wait for a further line. Feeding may go on afterwards."""
        return self._joiner.take(everything=True)

    def finish(self, now: float) -> list[LogLine]:
        """Return what is left at the end of a file, whose last line may lack its newline."""
        return self.feed(b"\n", now) + self.flush()

    def scan(self, stream: IO[bytes], now: float) -> Iterator[LogLine]:
        """Read a whole log, which PowerShell may have saved as UTF-16."""
        chunk = stream.read(CHUNK_BYTES)
        is_utf16 = chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        decoder = codecs.getincrementaldecoder("utf-16")("replace")
        while chunk:
            chunk = decoder.decode(chunk).encode() if is_utf16 else chunk
            if b"\x1b" in chunk:  # grep --color puts its marks inside words.
                chunk = chunk.replace(b"\x1b[01;31m\x1b[K", b"").replace(b"\x1b[m\x1b[K", b"")
            yield from self.feed(chunk, now)
            chunk = stream.read(CHUNK_BYTES)
        yield from self.finish(now)

    def _read(self, data: bytes, is_cut: bool, now: float) -> None:
        text = without_escapes(data.decode(errors="replace")).strip(_JUNK)
        records = [Record(text, text)] if is_cut else list(read_records(text, now, self._zone))
        whole = records[0]
        is_nccl = " NCCL WARN " in whole.message
        starts = [each.start() for each in _NCCL.finditer(whole.message)] if is_nccl else []
        if not any(starts):
            self._match(records, is_cut, now)
            return
        # NCCL's threads write with no regard for what else is on the line.
        for start, end in pairwise([*starts, None]):
            record = next(read_records(whole.message[start:end], now, self._zone))
            record.time = whole.time or record.time
            self._match([record], True, now)

    def _match(self, records: list[Record], only_jobs: bool, now: float) -> None:
        """Give a line, as read without a tag and with one, to the first shape that takes it."""
        places = dict.fromkeys(place for word, place in self._words if word in records[0].text)
        for shape in (shape for place in places for shape in self._families[place].shapes):
            if shape.origin is Origin.JOB:
                readings = records[:1]
            else:
                readings = [] if only_jobs else records[::-1]
            for record in readings:
                if shape.tags and record.tag and not shape.tags.fullmatch(record.tag):
                    continue
                if (groups := shape.match(record.message)) is not None:
                    self._add(shape, record, groups, now)
                    return

    def _add(self, shape: Shape, record: Record, groups: Groups, now: float) -> None:
        record.is_users |= self._job
        if record.time is None and (stamp := groups.get("stamp")):
            record.time = time_in(stamp, now, self._zone)
        for line in build_lines(shape, record, groups):
            which = line.at.pci if shape.join == "pci" else groups.get(shape.join or "")
            self._joiner.add(line, shape, (shape.family, line.origin, line.at.node, which))


def _line_start(block: bytes, low: int, high: int) -> int:
    """Return the offset after the last line end in a range, or 0 if there is none."""
    newline = block.rfind(b"\n", low, high)
    return max(newline, block.rfind(b"\r", max(low, newline), high)) + 1
