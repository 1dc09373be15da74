"""Is fed a log's bytes in chunks of any size, and returns the lines that it recognises."""

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import tzinfo
from functools import lru_cache, partial
from itertools import chain
from typing import IO

from fabwatch.formats.logs.events import Joiner
from fabwatch.formats.logs.matcher import Matcher
from fabwatch.formats.logs.shapes import LogShape, known_families
from fabwatch.formats.logs.words import WordFinder
from fabwatch.model.log_line import Endpoint, LogLine

CHUNK_BYTES = 1 << 16  # The fastest to feed.
_REACH = 8192  # Bytes that are read before a word and after it, however long its line.
_PREFIX = 400  # What is read before it in a line that is longer.
_CACHED_LINES = 512
# What `grep --color` puts inside words, and what a chat or a ticket makes of a pasted line.
_CHANGES = {"\x1b[01;31m\x1b[K": "", "\x1b[m\x1b[K": "", "\xa0": " ", "\u2019": "'", "\u2013": "-"}
_MAX_CHANGED = 16 << 20  # Bytes. Undoing them is slower than the scan, and no paste is longer.
_LINE_END = re.compile(rb"[\r\n]")  # A progress bar ends its lines with a carriage return.
_STORM = 2000  # Flush errors. They blame no one, so those that follow are only counted.
_FLUSH = re.compile(
    rb"Got completion from peer \S+ with (?:error |status=(?:\w+\()?)5\b"
    rb"(?![^\r\n]{0,600}?NCCL)(?:[^\r\n]{0,200}? localGid (?P<gid>\S{1,60}))?"
)
_MAX_GIDS = 100_000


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
        self._flushes = 0  # Since the last block that had none.
        self._gids: set[bytes] = set()  # The first line with each is read, to say whose it is.
        self._rest = b""
        self._done = 0  # How much of `_rest` is kept only as the context of what follows.

    def feed(self, data: bytes, now: float) -> list[LogLine]:
        """Return the events that `data` completes. `now` gives a year to times that lack one."""
        block = self._rest + data
        end = keep = _line_start(block, 0, len(block))
        if len(block) - end > 3 * _REACH:
            end, keep = len(block) - _REACH, len(block) - 2 * _REACH
        done = self._done
        hits = [hit for hit in self._finder.find(block) if done <= hit < end]
        counts = self._count_flushes(block, hits)
        for hit in hits:
            if count := counts.get(hit, int(done <= hit)):
                start = _line_start(block, max(0, hit - _REACH), hit)
                stop = _LINE_END.search(block, hit, hit + _REACH)
                done = stop.start() if stop else hit + _REACH
                is_cut = not start and hit >= _REACH
                text = block[hit - _PREFIX if is_cut else start : done]
                for line, shape, key in self._read(text, is_cut, now):
                    kept = (
                        replace(line, at=Endpoint(), peer=None, count=count) if count > 1 else line
                    )
                    self._joiner.add(kept, shape, key)
        self._rest, self._done = block[keep:], max(done, end) - keep
        return self._joiner.take()

    def _count_flushes(self, block: bytes, hits: list[int]) -> dict[int, int]:
        """Say how many lines each of a storm's hits stands for: the last all, and the rest none."""
        counted, before = [], self._flushes
        for hit in hits:
            if found := _FLUSH.match(block, hit):
                self._flushes += 1
                if found["gid"] and found["gid"] not in self._gids and len(self._gids) < _MAX_GIDS:
                    self._gids.add(found["gid"])
                elif self._flushes > _STORM and _is_first_warning(block, hit):
                    counted.append(hit)
        if self._flushes == before:
            self._flushes = 0
        return dict.fromkeys(counted, 0) | dict.fromkeys(counted[-1:], len(counted))

    def flush(self) -> list[LogLine]:
        """Return the events that wait for a further line. Feeding may go on afterwards."""
        return self._joiner.take(everything=True)

    def finish(self, now: float) -> list[LogLine]:
        """Return what is left at the end of a file, whose last line may lack its newline."""
        return self.feed(b"\n", now) + self.flush()

    def scan(self, stream: IO[bytes], now: float) -> Iterator[LogLine]:
        """Read a whole log."""
        for chunk in as_logged(iter(partial(stream.read, CHUNK_BYTES), b"")):
            yield from self.feed(chunk, now)
        yield from self.finish(now)


def as_logged(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Undo what saving or pasting did to a file. PowerShell, for one, saves as UTF-16."""
    first, offset = next(chunks, b""), 0
    chunks = chain([first], chunks)
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        chunks = map(str.encode, codecs.iterdecode(chunks, "utf-16", "replace"))
    for chunk in chunks:
        for changed, plain in _CHANGES.items() if offset < _MAX_CHANGED else ():
            chunk = chunk.replace(changed.encode(), plain.encode())
        offset += len(chunk)
        yield chunk


def _is_first_warning(block: bytes, hit: int) -> bool:
    start = _line_start(block, max(0, hit - _REACH), hit) or max(0, hit - _REACH)
    return block.count(b" NCCL WARN ", start, hit) == 1


def _line_start(block: bytes, low: int, high: int) -> int:
    """Return the offset after the last line end in a range, or 0 if there is none."""
    newline = block.rfind(b"\n", low, high)
    return max(newline, block.rfind(b"\r", max(low, newline), high)) + 1
