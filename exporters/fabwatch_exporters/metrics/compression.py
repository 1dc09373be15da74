"""Renders and compresses the sections of a text one by one, as one gzip stream."""

import struct
from collections.abc import Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from isal import isal_zlib

from fabwatch_exporters.metrics.text import Chunks

_THREADS = 2  # Arrow and ISA-L release the interpreter while they work.
_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # RFC 1952, with no name or time.
_LAST_BLOCK = b"\x03\0"  # RFC 1951: an empty one.

_Deflated = tuple[bytes, int, int]


class Section(NamedTuple):
    chunks: Chunks  # It renders them only when they are read.
    key: Hashable = None  # Sections with the same key have the same text. None matches nothing.


class Compressor:
    """Compresses one text after another, and reuses the sections that the last one had too."""

    def __init__(self) -> None:
        self._last: dict[Hashable, _Deflated] = {}

    def gzipped(self, sections: Iterable[Section], parallel: bool) -> bytes:
        """Return a single gzip member, since some clients read only the first."""
        parts, crc, size, kept = [_HEADER], 0, 0, {}
        with ThreadPoolExecutor(_THREADS) as pool:
            for key, deflated in (pool.map if parallel else map)(self._look_up, sections):
                blocks, own_crc, own_size = kept[key] = deflated
                parts.append(blocks)
                crc, size = isal_zlib.crc32_combine(crc, own_crc, own_size), size + own_size
        kept.pop(None, None)
        self._last = kept
        return b"".join([*parts, _LAST_BLOCK, struct.pack("<II", crc, size % 2**32)])

    def _look_up(self, section: Section) -> tuple[Hashable, _Deflated]:
        return section.key, self._last.get(section.key) or _deflated(section.chunks)


def _deflated(section: Chunks) -> _Deflated:
    """Return a section's deflate blocks, which end on a whole byte, with its CRC and size."""
    compressor, parts, crc, size = isal_zlib.compressobj(1, wbits=-15), [], 0, 0
    for chunk in section:
        parts.append(compressor.compress(chunk))
        crc, size = isal_zlib.crc32(chunk, crc), size + len(chunk)
    return b"".join([*parts, compressor.flush(isal_zlib.Z_FULL_FLUSH)]), crc, size
