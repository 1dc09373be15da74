"""Decodes a file however an editor or a terminal saved it, and finds a tool's output in it."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

from fabwatch.util.errors import ParseError

# Colours and cursor moves, window titles, and changes of character set or keypad mode.
_ESCAPES = re.compile(
    r"\x1b(?:\[[0-9;?]*[A-Za-z]|[\]k][^\a\x1b\n]*(?:\a|\x1b\\)|[()][0-9A-Z]|[=>])"
)
# The bytes themselves, or a function that opens them anew as a stream with `peek`.
Content = bytes | Callable[[], IO[bytes]]

_CHUNK = 4 << 20
HEAD_BYTES = 1 << 20
_JSON_START = re.compile(r"^[ \t]*+(\{|\[\s*+\{)", re.MULTILINE)
TOOL = (
    r"(?:ib(?:stat|status|netdiscover|linkinfo|queryerrors|switches|dev2netdev)|perfquery|ethtool"
    r"|m(?:lx|st)link|(?:nvidia|amd)-smi|rdma|lldpctl|lspci|squeue|sacct|sinfo|scontrol|dmesg)"
)
_COMMAND = rf"(?:(?:\S*/)?{TOOL}|sudo|ssh|srun|kubectl|pdsh|clush|for \w+ in|exit|logout)(?!\S)"
# A prompt that is more than a bare sign: the usual ones of bash, zsh and switches' shells, one
# that starts with an arrow, or any that ends in a sign and is followed by a known command.
PROMPT = (
    r"(?:(?:\(\S+\) )?(?:\[[\w.-]++@[^\]\n]*\] ?|[\w.-]++@[\w.-]++(?:[: ]\S*? ?)?|[\w.-]++:[~/]\S* "
    r"|-?(?:ba)?sh-[\d.]+)[#$%]"
    r"|(?:\(\S+\) )?(?:➜  \S+(?: git:\S+)?(?: ✗)?|\u276f)"
    rf"|(?![#\s])[^\n#$%>]{{1,120}}+(?<![=-])[#$%>](?= {_COMMAND})"
    rf"|[^\0-\x7f]{{1,3}}(?= {_COMMAND}))"
)
_PROMPT = re.compile(rf"^(?:{PROMPT}|(?:\(\S+\) )?[#$])(?: .*)?$", re.MULTILINE)


def text_stream(stream: IO[bytes], start: bytes) -> io.TextIOWrapper:
    """Open a byte stream as UTF-8 or UTF-16 text, judging by the bytes at its `start`."""
    return io.TextIOWrapper(stream, json.detect_encoding(start), errors="replace", newline="\n")


def decode(data: bytes) -> str:
    return with_plain_line_ends(without_escapes(_text(data)))


def without_escapes(text: str) -> str:
    return _ESCAPES.sub("", text)


def to_utf8(data: bytes) -> bytes:
    return _text(data).encode()


def with_plain_line_ends(text: str) -> str:
    """Convert line endings to newlines, including the doubled returns of a terminal's log."""
    if "\r" not in text:
        return text
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _text(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), errors="replace")


def open_content(content: Content) -> IO[bytes]:
    return io.BufferedReader(io.BytesIO(content)) if isinstance(content, bytes) else content()


def read_content(content: Content, max_bytes: float = float("inf")) -> bytes:
    """Read the whole content, or only its first `max_bytes`."""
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


def head(content: Content) -> str:
    """Return the start of a file as text, which is enough to recognise its format."""
    start = read_content(content, HEAD_BYTES)
    return "" if start.startswith(b"PAR1") else decode(start)


@contextmanager
def at_line(line: int | None) -> Iterator[None]:
    """Add a line number to any ParseError raised in the block."""
    try:
        yield
    except ParseError as error:
        raise ParseError(str(error), line) from None


def document(text: str, opens: str, closes: str) -> str:
    """Cut out the text from the first `opens` line to the last `closes`, keeping line numbers."""
    first = re.search(rf"^[ \t]*({opens})", text, re.MULTILINE)
    start = first.start(1) if first else 0
    lasts = re.finditer(
        rf"{re.escape(closes)}(?=[ \t]*$|\[?\w{{1,32}}@)", text[start:], re.MULTILINE
    )
    end = start + max((each.end() for each in lasts), default=len(text))
    return "\n" * text.count("\n", 0, start) + text[start:end]


def json_opener(text: str) -> str:
    """Return the `{` or `[` of the first line that starts an object or a list of them, or ""."""
    first = _JSON_START.search(text)
    return first[1][0] if first else ""


def json_in(text: str) -> str:
    if json_opener(text) == "[":
        return document(text, r"\[\s*\{", "]")
    return document(text, r"\{", "}")


def without_prompts(text: str) -> str:
    """Blank out shell prompts, keeping line numbers."""
    return _PROMPT.sub("", text)
