"""TOML files checked against a settings model, with errors that name the key and the fix."""

import difflib
import re
import tomllib
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fabwatch.util.errors import ParseError

_Model = TypeVar("_Model", bound=BaseModel)

# Common mistakes in a TOML line, each with its fix.
_COMMON_MISTAKES = (
    (r"^```", "remove the code fence"),
    (r"[\u00a0\u202f\u200b]", "it holds a no-break space; type a plain one"),
    (r"[\u2018\u2019\u201c\u201d]", "it holds curly quotes; type straight ones"),
    (r'=\s*"[^"]*\\', "put text with backslashes in 'single quotes'"),
    (r"=\s*-?\d+,\d", "write numbers with a decimal point and no thousands separator"),
    (r"=\s*(True|TRUE|False|FALSE)\b", "write true and false in lower case"),
    (r"^\s*\w+\s*:", "write key = value"),
    (r"=\s*[\w/~.]", 'put text in quotes, as in "10s"'),
)


def parse_toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        reason, _, place = str(error).rpartition(" (at ")
    except (ValueError, RecursionError):
        raise ParseError("TOML with too long a number, or nested too deeply") from None
    lines = text.split("\n")
    found = re.match(r"line (\d+)", place)
    number = int(found[1]) if found else text.rstrip().count("\n") + 1
    # The line itself is not shown, since it may hold a secret.
    fixes = (
        f"; {fix}"
        for pattern, fix in _COMMON_MISTAKES
        if re.search(pattern, lines[number - 1][:1000])
    )
    raise ParseError(f"not valid TOML at line {number}: {reason}{next(fixes, '')}")


def validate(model: type[_Model], data: Mapping[str, Any], folder: Path) -> _Model:
    """Validate data against a model. Relative paths are resolved from `folder`."""
    try:
        return model.model_validate(data, context={"folder": folder})
    except ValidationError as failure:
        # A misspelt key also makes the right one missing, so report the unknown key first.
        error = min(failure.errors(), key=lambda each: each["type"] != "extra_forbidden")
    key, siblings = _locate(model, error["loc"])
    context = error.get("ctx", {})
    tag = str(context.get("discriminator", "")).strip("'")
    match error["type"]:
        case "extra_forbidden" | "unexpected_keyword_argument":
            message = f"unknown key {key!r}{_suggestion(str(error['loc'][-1]), siblings)}"
        case "missing":
            message = f"the key {key!r} is required"
        case "union_tag_not_found":
            message = f"the key '{key}.{tag}' is required"
        case "union_tag_invalid":
            tags = [each.strip(" '") for each in context["expected_tags"].split(",")]
            message = f"{key}: unknown {tag} {context['tag']!r}{_suggestion(context['tag'], tags)}"
        case "tuple_type" if not isinstance(error["input"], dict):
            message = f"{key}: expected a list, as in {error['loc'][-1]} = [...]"
        case "tuple_type":
            key = re.sub(r"\[\d+\]", "", key)
            message = f"{key}: expected a list; a repeated section is written [[{key}]]"
        case _:
            text = error["msg"].removeprefix("Value error, ")
            message = f"{key}: {text[:1].lower()}{text[1:]}" if key else text
    raise ParseError(message)


def _suggestion(word: str, options: Sequence[str]) -> str:
    if close := difflib.get_close_matches(word.lower(), options, n=1):
        return f"; did you mean {close[0]!r}?"
    return f"; expected one of {', '.join(options)}" if options else ""


def _locate(model: type[BaseModel], location: Sequence[int | str]) -> tuple[str, list[str]]:
    """Return a key as the user would write it, and the keys that are allowed beside it."""
    key, models, siblings = "", [model], []
    for part in location:
        tagged = [each for each in models if len(models) > 1 and part in _tags(each)]
        if isinstance(part, int):
            key += f"[{part + 1}]"
        elif tagged:
            models = tagged
        else:
            key += f".{part}" if key else part
            siblings = [name for each in models for name in each.model_fields]
            fields = [each.model_fields[part] for each in models if part in each.model_fields]
            models = [x for field in fields for x in _models_in(field.annotation)] or models
    return key, siblings


def _tags(model: type[BaseModel]) -> tuple[Any, ...]:
    field = model.model_fields.get("type") or model.model_fields.get("kind")
    return typing.get_args(field.annotation) if field else ()


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and not isinstance(annotation, types.GenericAlias):
        if issubclass(annotation, BaseModel):
            yield annotation
        return
    for argument in typing.get_args(annotation):
        yield from _models_in(argument)
