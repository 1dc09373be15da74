"""A file's bytes. A large file is read only as far as its reader needs."""

import io
from collections.abc import Callable
from typing import IO

# The bytes themselves, or a function that opens them anew as a stream with `peek`.
Content = bytes | Callable[[], IO[bytes]]

_CHUNK = 4 << 20


def open_content(content: Content) -> IO[bytes]:
    return io.BufferedReader(io.BytesIO(content)) if isinstance(content, bytes) else content()


def read_content(content: Content, max_bytes: float = float("inf")) -> bytes:
    """Read it whole, or only its first `max_bytes`."""
    if isinstance(content, bytes) and len(content) <= max_bytes:
        return content
    with open_content(content) as stream:
        return read_up_to(stream, max_bytes)


def read_up_to(stream: IO[bytes], max_bytes: float) -> bytes:
    """Read in chunks, since `read(n)` allocates `n` bytes however few there are."""
    data = io.BytesIO()
    while chunk := stream.read(int(min(_CHUNK, max_bytes - data.tell()))):
        data.write(chunk)
    return data.getvalue()
