"""The part of a file that its format is recognised by."""

from fabwatch.formats.text import decode

_LOOKED_AT = 1 << 20  # Bytes.


def head(data: bytes) -> str:
    return "" if data.startswith(b"PAR1") else decode(data[:_LOOKED_AT])
