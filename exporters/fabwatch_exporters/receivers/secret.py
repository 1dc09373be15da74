"""A secret NAME is given by the key NAME_file, NAME_env or, for some, NAME itself."""

import os
import re
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BeforeValidator, SecretStr

from fabwatch.model.settings import ConfigPath
from fabwatch.util.errors import InputError


def _check_path(path: object) -> object:
    if "://" in str(path):
        raise ValueError("expected the path of a file, not an address")
    return path


def _check_variable(name: str) -> str:
    if not name.isidentifier():
        raise ValueError("expected the name of an environment variable, not its value")
    return name


SecretFile = Annotated[ConfigPath, BeforeValidator(_check_path)]
SecretVariable = Annotated[str, AfterValidator(_check_variable)]


def variable_text(name: str, key: str) -> str:
    """Name a variable in an error. One that is unset may be the secret, pasted into `key`."""
    if name in os.environ:
        return f"the variable {name} ({key})"
    return f"the variable that {key} names"


def file_text(path: Path) -> str:
    """Name a file in an error, without a missing part that may be the secret itself."""
    found = next((x for x in (path, *path.parents) if os.path.lexists(x)), path.parent)
    words = re.split(r"[./_-]", str(path.relative_to(found)))
    return str(path if all(re.fullmatch("[a-z]{0,12}", x) for x in words) else found / "…")


class Secret(NamedTuple):
    name: str
    file: Path | None
    variable: str | None
    inline: SecretStr | None = None

    @property
    def origin(self) -> str:
        if self.file:
            return f"{self.name}_file {file_text(self.file)}"
        return variable_text(self.variable, f"{self.name}_env") if self.variable else self.name

    def check(self, required: bool) -> None:
        given = sum(each is not None for each in (self.file, self.variable, self.inline))
        others = f"{self.name}_file and {self.name}_env"
        if required and given != 1:
            raise ValueError(f"give exactly one of {self.name}, {others}")
        if given > 1:
            inline = "" if self.inline is None else f"{self.name}, "
            raise ValueError(f"give only one of {inline}{others}")

    def read(self) -> SecretStr | None:
        if self.file:
            try:
                text = self.file.read_text(encoding="utf-8-sig", errors="replace")
            except OSError as error:
                raise InputError(f"{self.origin}: {error.strerror}") from None
        elif self.variable:
            text = os.environ.get(self.variable, "")
        elif self.inline is not None:
            text = self.inline.get_secret_value()
        else:
            return None
        if not (text := text.strip()):
            raise InputError(f"{self.origin} is {'unset or ' if self.variable else ''}empty")
        if not (text.isascii() and text.isprintable()):
            raise InputError(f"{self.origin} must hold one line of ASCII text")
        return SecretStr(text)
