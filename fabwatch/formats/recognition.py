"""The part of a file that its format is recognised by."""

from fabwatch.formats.content import Content, read_content
from fabwatch.formats.text import decode

_LOOKED_AT = 1 << 20  # Bytes.


def head(content: Content) -> str:
    start = read_content(content, _LOOKED_AT)
    return "" if start.startswith(b"PAR1") else decode(start)
