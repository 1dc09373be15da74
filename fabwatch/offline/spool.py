"""Traces of any size: parsed once, and kept in a temporary file until they are replayed."""

import gzip
import io
import math
import os
import pickle
import re
import tempfile
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

from fabwatch.formats.text import decode, open_content
from fabwatch.model.trace import Trace, joined
from fabwatch.runtime import files
from fabwatch.util.errors import FabwatchError, InputError, ParseError

IN_MEMORY = 128 << 20  # Bytes of parts that are kept as they are. The rest go to disk.
_SNIFF_CHARACTERS = 1 << 18
_HEADER_LINES = 1000


class _SpooledPart(NamedTuple):
    pickled: bytes  # The part without its arrays.
    offset: int
    sizes: list[tuple[int, int]]  # Of each array, packed and not.


class Spool:
    """Holds trace parts in memory, and then in a private temporary file."""

    def __init__(self) -> None:
        import pyarrow as pa  # It is slow to import, and logs do not need it.

        self._codec = pa.Codec("lz4_raw")
        # /tmp is often held in memory.
        large = "/var/tmp" if os.access("/var/tmp", os.W_OK) else None
        self._folder, self._free_bytes = os.environ.get("TMPDIR") or large, IN_MEMORY

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def put(self, part: Trace) -> _SpooledPart | Trace:
        arrays: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(part, protocol=5, buffer_callback=arrays.append)
        self._free_bytes -= sum(array.raw().nbytes for array in arrays)
        if self._free_bytes >= 0:
            return part
        try:
            offset = self._file.seek(0, io.SEEK_END)
            raw = (array.raw() for array in arrays)
            sizes = [(self._file.write(self._codec.compress(each)), len(each)) for each in raw]
            self._file.flush()
        except OSError as error:
            raise FabwatchError(
                f"cannot keep the trace in {self._folder or 'a temporary file'}:"
                f" {error.strerror}; set TMPDIR to a folder with room"
            ) from None
        return _SpooledPart(pickled, offset, sizes)

    def get(self, place: _SpooledPart | Trace) -> Trace:
        if isinstance(place, Trace):
            return place
        self._file.seek(place.offset)
        arrays = [
            self._codec.decompress(self._file.read(packed), size) for packed, size in place.sizes
        ]
        part: Trace = pickle.loads(place.pickled, buffers=arrays)
        return part


class SpooledTrace:
    """One file's rows. Iterating gives them in time order, a part at a time."""

    def __init__(self, path: Path, spool: Spool, warn: files.Warn) -> None:
        from fabwatch.formats.tables import table, trace

        self._spool, self._parser = spool, trace.TraceParser()
        self._places: list[_SpooledPart | Trace] = []
        starts, has_values = [], False
        with files.naming(path), path.open("rb") as file:
            tables = table.parse_parts(_opened(file, path), trace.REQUIRED, trace.expected_type)
            # The next part is split into cells while this one is parsed and packed.
            with ThreadPoolExecutor(1) as ahead:
                coming = ahead.submit(next, tables, None)
                while each := coming.result():
                    coming = ahead.submit(next, tables, None)
                    part = self._parser.parse(each)
                    if len(part.time):
                        has_values = has_values or bool(part.names())
                        starts.append(float(part.time[0]))
                        self._places.append(spool.put(part))
            self._parser.finished(part)
        if not has_values:
            raise InputError(f"{path}: it has a header, but no values")
        files.warn_about(path, self._parser.warnings, warn)
        # For each part, the earliest time in those after it.
        self._later = list(accumulate(reversed(starts[1:]), min, initial=math.inf))[::-1]

    def __iter__(self) -> Iterator[Trace]:
        """Yield the parts in time order, holding a row back only while earlier ones are to come."""
        waiting: list[Trace] = []
        for place, later in zip(self._places, self._later, strict=True):
            waiting.append(self._parser.finished(self._spool.get(place)))
            ready = [part.before(later) for part in waiting if part.time[0] < later]
            waiting = [part.since(later) for part in waiting if part.time[-1] >= later]
            if all(a.time[-1] <= b.time[0] for a, b in pairwise(ready)):
                yield from ready
            else:
                yield joined(ready)


def is_trace(path: Path) -> bool:
    """Tell from its start whether a file is a trace. A pipe is left unread."""
    if not path.is_file():
        return False
    with files.naming(path), path.open("rb") as file:
        if not _may_be_trace(file):
            return False
        from fabwatch.formats.tables import table, trace

        try:
            next(table.parse_parts(_opened(file, path), trace.REQUIRED, first=_SNIFF_CHARACTERS))
        except ParseError:  # Whatever reads it next will say what is wrong.
            return False
    return True


def _may_be_trace(file: io.BufferedReader) -> bool:
    stream = files.LogGzip(fileobj=file) if files.is_gzipped(file) else file
    start = stream.read(_SNIFF_CHARACTERS)
    file.seek(0)
    lines = decode(start).lower().split("\n", _HEADER_LINES)[:_HEADER_LINES]
    words = (set(re.findall("[a-z]+", line)) for line in lines if "port" in line)
    return start.startswith((b"PAR1", b"PK")) or any({"time", "node", "port"} <= x for x in words)


def _opened(file: io.BufferedReader, path: Path) -> Any:
    from fabwatch.formats.tables import table

    zipped = files.is_gzipped(file)
    stream = gzip.GzipFile(fileobj=file) if zipped else file
    if zipped and table.needs_seeking(stream):
        return open_content(files.content_of(path))
    return stream
