"""Escapes and shortens text, so that names from the fabric or a scheduler never act as markup."""

import re
from collections.abc import Callable

from fabwatch.util.units import printable

_ZERO_WIDTH_SPACE = "\u200b"
_DIRECTION_MARKS = re.compile("[\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]")
# Services act on these with no markup at all, and have no escape for them.
_TRIGGERS = re.compile(
    r"""
      [@#~<](?=\S)                 # Mentions, mail addresses, tags, channels, <!here>.
    | (?<![a-z0-9])[:;](?=\S)      # Smileys.
    | :(?!\d\d?:)[\w+-]+(?=:)      # :emoji:, broken late so that "h1:eth0: down" keeps its name.
    | :(?=//) | \b(?:mailto|tel):  # Addresses.
    | www(?=\d{0,3}\.)
    | \{(?=\{)                     # {{DATE(...)}} in Teams.
    """,
    re.VERBOSE | re.IGNORECASE,
)
_MARKDOWN = re.compile(
    r"""
      [\\`*~|\[\]<>#&$]
    | (?<![a-zA-Z0-9])_ | _(?![a-zA-Z0-9])    # Inside a word, as in mlx5_0, it is only text.
    | ^[-+=:]                                 # Lists, underlined headings and tables.
    """,
    re.VERBOSE,
)
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?= |$)")


def escape_mentions(text: str) -> str:
    """Make one line that looks the same, but mentions nobody and links nowhere."""
    line = printable(_DIRECTION_MARKS.sub("?", " ".join(text.split())))
    return _TRIGGERS.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", line)


def pastable(command: str) -> str | None:
    """Make a shell command inert, and keep its meaning. Return None if that cannot be done.

    A zero-width space would spoil a paste, but a shell ignores `''`, in single quotes and out.
    """
    is_plain = command.isprintable() and "`" not in command and "  " not in command
    return _TRIGGERS.sub(r"\g<0>''", command) if is_plain else None


def markdown_text(line: str) -> str:
    return _LIST_NUMBER.sub(r"\1\\\2", _MARKDOWN.sub(r"\\\g<0>", line))


def cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1].rstrip() + "…"


def escaped_within(text: str, escape: Callable[[str], str], limit: int) -> str:
    """Escape text and keep it within a limit. It is cut first, so that no escape is split."""
    tries = (escape(cut(text, size)) for size in range(min(len(text), limit) + 1, 0, -1))
    return next(each for each in tries if length(each) <= limit)


def length(text: str) -> int:
    """Count UTF-16 units, which is never less than a service's own count of characters."""
    return len(text.encode("utf-16-le")) // 2
