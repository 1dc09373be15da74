"""Bytes to text, however an editor or a terminal saved them."""

import codecs
import re

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def to_utf8(data: bytes) -> bytes:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace").encode()
    data = data.removeprefix(codecs.BOM_UTF8)
    if not data.isascii():
        try:
            data.decode()
        except UnicodeDecodeError:
            return data.decode("cp1252", errors="replace").encode()
    return data


def decode(data: bytes) -> str:
    text = _COLOURS.sub("", to_utf8(data).decode())
    return re.sub(r"\r*\n|\r", "\n", text)
