"""Config keys that give a secret."""

import os
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, SecretStr, model_validator

from fabwatch.model.settings import ConfigPath, Settings
from fabwatch.util.secret import Secret


def _check_secret_path(path: object) -> object:
    if "://" in str(path):
        raise ValueError("expected the path of a file, not an address")
    return path


def _check_variable(name: str) -> str:
    if not (name.isidentifier() or name in os.environ):  # Kubernetes allows `-` and `.` too.
        raise ValueError("expected the name of an environment variable, not its value")
    return name


SecretFile = Annotated[ConfigPath, BeforeValidator(_check_secret_path)]
SecretVariable = Annotated[str, AfterValidator(_check_variable)]


class SecretSettings(Settings):
    """A section with secrets. The key NAME_file, NAME_env or, for some, NAME gives each one."""

    def secret(self, name: str) -> Secret:
        keys = self.__dict__
        inline: SecretStr | None = keys.get(name)
        text = None if inline is None else inline.get_secret_value()
        return Secret(name, keys[f"{name}_file"], keys.get(f"{name}_env"), text)

    def require_secret(self, name: str) -> None:
        if not self._keys_given(name):
            raise ValueError(f"give one of {name}, {name}_file and {name}_env")

    def _keys_given(self, name: str) -> list[str]:
        return [
            x for x in (name, f"{name}_file", f"{name}_env") if self.__dict__.get(x) is not None
        ]

    @model_validator(mode="after")
    def _check_one_key_per_secret(self) -> Self:
        for key in self.__dict__:
            if key.endswith("_env") and len(given := self._keys_given(key[:-4])) > 1:
                raise ValueError(f"give only one of {' and '.join(given)}")
        return self
