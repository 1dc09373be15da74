"""The base class of config sections, and the types of their keys."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from fabwatch.util.units import parse_duration


def _relative_to_config(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path())
    return folder / path.expanduser()


Duration = Annotated[float, BeforeValidator(parse_duration)]
Period = Annotated[Duration, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
ConfigPath = Annotated[Path, AfterValidator(_relative_to_config)]


class Settings(BaseModel):
    """A section that refuses unknown keys, so that a misspelling is never ignored."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
        hide_input_in_errors=True,
    )
