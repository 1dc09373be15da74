"""JSON from other programs, checked against models that name only the fields that matter."""

import json
from collections.abc import Collection
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from fabwatch.util.errors import ParseError


class Record(BaseModel):
    """An object in which null means the same as absent."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: object) -> object:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


_Record = TypeVar("_Record", bound=Record)


def parse_json(text: str | bytes, unwanted: Collection[str] = ()) -> Any:
    """Parse JSON, dropping the bulky lists and objects named in `unwanted` as they are read."""

    # A Python hook also lets other threads run. Without one, json holds the GIL until it is done.
    def prune(fields: dict[str, Any]) -> dict[str, Any]:
        for key in unwanted:
            if isinstance(fields.get(key), list | dict):  # A label may have the same name.
                del fields[key]
        return fields

    if isinstance(text, bytes):
        text = text.decode(errors="replace")
    try:
        return json.loads(text, object_hook=prune, strict=False)
    except json.JSONDecodeError as error:
        raise ParseError(f"broken or cut-off JSON: {error.msg}", error.lineno) from None
    except (ValueError, RecursionError):
        raise ParseError("JSON with too long a number, or nested too deeply") from None


def check(model: type[_Record], document: object, what: str = "the JSON") -> _Record:
    try:
        return model.model_validate(document)
    except ValidationError as failure:
        error = failure.errors()[0]
    where = ".".join(map(str, error["loc"])) or what
    wrong = "expected an object" if error["type"] == "model_type" else error["msg"]
    raise ParseError(f"{where}: {wrong[:1].lower()}{wrong[1:]}")
