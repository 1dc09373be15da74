"""Reads tokens, passwords and keys. No error quotes a secret, even one put in the wrong key."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from fabwatch.util.errors import InputError

_MAX_LENGTH = 65_535  # The most that an MQTT password or an HTTP header can hold.


@dataclass(frozen=True)
class Secret:
    """Where to find the secret that the key NAME_file, NAME_env or NAME gives."""

    name: str
    file: Path | None = None
    variable: str | None = None
    inline: str | None = field(default=None, repr=False)

    @property
    def origin(self) -> str:
        """Name the file, variable or key, for an error."""
        if self.file:
            return f"{self.name}_file {safe_path(self.file)}"
        if not self.variable:
            return self.name
        if self.variable in os.environ:
            return f"the variable {self.variable} ({self.name}_env)"
        return f"the variable that {self.name}_env names"  # The name may be the secret itself.

    def read(self, verbatim: bool = False) -> str | None:
        """Return the secret as it is now, or None if none is configured."""
        if self.file:
            text = read_secret_file(self.file, self.origin, verbatim)
        elif self.variable:
            text = clean_secret(os.environ.get(self.variable, ""), self.origin, verbatim)
        elif self.inline is not None:
            text = clean_secret(self.inline, self.origin, verbatim)
        else:
            return None
        if not text:
            raise InputError(f"{self.origin} is {'unset or ' if self.variable else ''}empty")
        return text


def read_secret_file(path: Path, origin: str, verbatim: bool = False) -> str:
    """Return a file's secret, which may be empty. Errors call the file `origin`."""
    try:
        return clean_secret(path.read_text("utf-8", "replace"), origin, verbatim)
    except OSError as error:
        raise InputError(f"cannot read {origin}: {error.strerror}") from None


def clean_secret(text: str, origin: str, verbatim: bool = False) -> str:
    """Strip a byte-order mark and white space, and check that one line of ASCII is left.

    A `verbatim` secret is a password that keeps its spaces and may hold any letters.
    """
    text = text.removeprefix("\ufeff").strip("\r\n" if verbatim else None)
    if not (text.isprintable() and (verbatim or text.isascii())):
        raise InputError(f"{origin} must hold one line of {'' if verbatim else 'ASCII '}text")
    if len(text.encode()) > _MAX_LENGTH:
        raise InputError(f"{origin} holds more than {_MAX_LENGTH:,} bytes")
    return text


def safe_path(path: Path) -> str:
    """Format a path for an error, without a missing part that may be the secret itself."""
    found = next((x for x in (path, *path.parents) if os.path.lexists(x)), path.parent)
    words = re.split(r"[./_-]", str(path.relative_to(found)))
    return str(path if all(re.fullmatch("[a-z]{0,12}", x) for x in words) else found / "…")
