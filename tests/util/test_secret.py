import re
from typing import get_args

import pytest
from pydantic import ValidationError

from fabwatch.collectors.schedulers.slurm import SlurmSettings
from fabwatch.config.schema import Config
from fabwatch.model.secret_settings import SecretVariable
from fabwatch.model.settings import Settings
from fabwatch.util.errors import InputError
from fabwatch.util.secret import Secret


@pytest.mark.parametrize("verbatim", [False, True])
@pytest.mark.parametrize("text", ["abc", "abc\n", "\ufeffabc\r\n"])
def test_a_byte_order_mark_and_a_newline_are_dropped(tmp_path, monkeypatch, text, verbatim):
    (tmp_path / "token").write_bytes(text.encode())
    monkeypatch.setenv("TOKEN", text)
    assert Secret("token", tmp_path / "token").read(verbatim) == "abc"
    assert Secret("token", variable="TOKEN").read(verbatim) == "abc"


def test_a_verbatim_secret_keeps_its_spaces_and_letters():
    assert Secret("password", inline=" pässword \n").read(verbatim=True) == " pässword "


@pytest.mark.parametrize("text", ["hunter2\nhunter2\n", "hunter2é", "hunter2" * 10_000, " \n"])
def test_a_bad_secret_is_refused_and_not_quoted(tmp_path, text):
    (tmp_path / "token").write_text(text)
    with pytest.raises(InputError, match="token_file") as caught:
        Secret("token", tmp_path / "token").read()
    assert "hunter2" not in str(caught.value)


def test_a_secret_pasted_as_the_name_of_a_variable_or_file_is_not_quoted(tmp_path):
    with pytest.raises(InputError, match=r"^the variable that token_env names is unset or empty$"):
        Secret("token", variable="Zx81secret").read()
    with pytest.raises(InputError, match=re.escape(f"token_file {tmp_path}/…: No such file")):
        Secret("token", tmp_path / "Zx81secret").read()


def sections(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        yield annotation
        parts = [field.annotation for field in annotation.model_fields.values()]
    else:
        parts = get_args(annotation)
    for part in parts:
        yield from sections(part)


def test_every_env_key_refuses_a_pasted_value():
    fields = {
        f"{section.__name__}.{key}": field.annotation
        for section in sections(Config)
        for key, field in section.model_fields.items()
        if key.endswith("_env")
    }
    assert "UfmSettings.token_env" in fields
    assert [key for key, kind in fields.items() if kind != SecretVariable | None] == []


def test_a_secret_is_given_by_one_key_only():
    with pytest.raises(ValidationError, match="give only one of token_file and token_env"):
        SlurmSettings(url="http://slurm", token_file="jwt", token_env="JWT")
