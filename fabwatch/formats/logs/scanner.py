"""Is fed a log's bytes in chunks of any size, and returns the lines that it recognises."""

import codecs
import re
from collections.abc import Iterator, Sequence
from datetime import tzinfo
from functools import lru_cache
from typing import IO

from fabwatch.formats.logs.events import Joiner
from fabwatch.formats.logs.matcher import Matcher
from fabwatch.formats.logs.shapes import LogShape, known_families
from fabwatch.formats.logs.words import WordFinder
from fabwatch.model.log_line import LogLine

CHUNK_BYTES = 1 << 16  # The fastest to feed.
_REACH = 8192  # Bytes that are read before a word and after it, however long its line.
_PREFIX = 400  # What is read before it in a line that is longer.
_CACHED_LINES = 512
# What `grep --color` puts inside words, and what a chat or a ticket makes of a pasted line.
_CHANGES = {"\x1b[01;31m\x1b[K": "", "\x1b[m\x1b[K": "", "\xa0": " ", "\u2019": "'", "\u2013": "-"}
_MAX_CHANGED = 16 << 20  # Bytes. Undoing them is slower than the scan, and no paste is longer.
_LINE_END = re.compile(rb"[\r\n]")  # A progress bar ends its lines with a carriage return.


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
        families = (*(shape.family() for shape in shapes), *known)
        self._finder = WordFinder({word.encode() for each in families for word in each.words})
        # A storm repeats its lines.
        self._read = lru_cache(_CACHED_LINES)(Matcher(families, job, zone).read)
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
                for each in self._read(
                    block[hit - _PREFIX if is_cut else start : done], is_cut, now
                ):
                    self._joiner.add(*each)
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
        offset = 0
        while chunk:
            chunk = decoder.decode(chunk).encode() if is_utf16 else chunk
            yield from self.feed(as_logged(chunk, offset), now)
            offset += len(chunk)
            chunk = stream.read(CHUNK_BYTES)
        yield from self.finish(now)


def as_logged(chunk: bytes, offset: int) -> bytes:
    """Undo what saving or pasting did to the chunk of a file at this offset."""
    for changed, plain in _CHANGES.items() if offset < _MAX_CHANGED else ():
        chunk = chunk.replace(changed.encode(), plain.encode())
    return chunk


def _line_start(block: bytes, low: int, high: int) -> int:
    """Return the offset after the last line end in a range, or 0 if there is none."""
    newline = block.rfind(b"\n", low, high)
    return max(newline, block.rfind(b"\r", max(low, newline), high)) + 1
