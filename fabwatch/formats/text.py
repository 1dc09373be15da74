"""Bytes to text, however an editor or a terminal saved them."""

import io
import json
import re
from typing import IO

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def text_stream(stream: IO[bytes], start: bytes) -> IO[str]:
    """Open a byte stream as UTF-8 or UTF-16 text, judging by the bytes at its `start`."""
    return io.TextIOWrapper(stream, json.detect_encoding(start), errors="replace", newline="\n")


def decode(data: bytes) -> str:
    return with_plain_line_ends(_COLOURS.sub("", _text(data)))


def to_utf8(data: bytes) -> bytes:
    return _text(data).encode()


def with_plain_line_ends(text: str) -> str:
    """Convert line endings to newlines, including the doubled returns of a terminal's log."""
    if "\r" not in text:
        return text
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _text(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), errors="replace")
