"""Renders and compresses the sections of a text in parallel, as one gzip stream."""

import struct
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from isal import isal_zlib

from fabwatch_exporters.metrics.text import Chunks

_THREADS = 2  # Arrow and ISA-L release the interpreter while they work.
_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # RFC 1952, with no name or time.
_LAST_BLOCK = b"\x03\0"  # RFC 1951: an empty one.


def gzipped(sections: Iterable[Chunks]) -> bytes:
    """Compress the sections into a single gzip member, since some clients read only the first."""
    parts, crc, size = [_HEADER], 0, 0
    with ThreadPoolExecutor(_THREADS) as pool:
        for blocks, own_crc, own_size in pool.map(_deflated, sections):
            parts.append(blocks)
            crc, size = isal_zlib.crc32_combine(crc, own_crc, own_size), size + own_size
    return b"".join([*parts, _LAST_BLOCK, struct.pack("<II", crc, size % 2**32)])


def _deflated(section: Chunks) -> tuple[bytes, int, int]:
    """Return a section's deflate blocks, which end on a whole byte, with its CRC and size."""
    compressor, parts, crc, size = isal_zlib.compressobj(1, wbits=-15), [], 0, 0
    for chunk in section:
        parts.append(compressor.compress(chunk))
        crc, size = isal_zlib.crc32(chunk, crc), size + len(chunk)
    return b"".join([*parts, compressor.flush(isal_zlib.Z_FULL_FLUSH)]), crc, size
