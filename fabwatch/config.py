"""The config file. A new source or receiver is one more type in a list here."""

import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, field_validator

from fabwatch.collectors.emulator import EmulatorSettings
from fabwatch.collectors.ethtool import EthtoolSettings
from fabwatch.collectors.infiniband.collector import InfinibandSettings
from fabwatch.collectors.jobs_file import JobsFileSettings
from fabwatch.collectors.sysfs import SysfsSettings
from fabwatch.files import naming, read_text
from fabwatch.formats.settings_file import parse_toml, validate
from fabwatch.model.address import DEFAULT_ADDRESS, Address, parse_address
from fabwatch.model.rules import Rules
from fabwatch.model.settings import ConfigPath, Period, Settings
from fabwatch_exporters.prometheus import MetricsSettings
from fabwatch_exporters.slack import SlackSettings
from fabwatch_exporters.webhook import WebhookSettings

AnyCollector = InfinibandSettings | SysfsSettings | EthtoolSettings | EmulatorSettings
AnyScheduler = JobsFileSettings
AnyReceiver = WebhookSettings | SlackSettings

_Section = TypeVar("_Section", bound=AnyCollector | AnyScheduler | AnyReceiver)


def _over_defaults(overrides: object) -> object:
    defaults: dict[str, Any] = {}
    for file in files("fabwatch_rules").iterdir():
        if file.name.endswith(".toml"):
            defaults |= tomllib.loads(file.read_text(encoding="utf-8"))
    return _merged(defaults, overrides)


def _merged(base: object, over: object) -> object:
    if isinstance(base, Mapping) and isinstance(over, Mapping):
        return {**base, **{key: _merged(base.get(key), value) for key, value in over.items()}}
    return over


class Config(Settings):
    fabric: str = Field(default="default", min_length=1)
    listen: Annotated[Address, BeforeValidator(parse_address)] = DEFAULT_ADDRESS
    state_dir: ConfigPath | None = None
    interval: Period = Field(default=10.0, ge=0.1)
    topology: ConfigPath | None = None
    hosts: ConfigPath | None = None
    collector: tuple[Annotated[AnyCollector, Field(discriminator="type")], ...] = ()
    scheduler: tuple[AnyScheduler, ...] = ()
    notify: tuple[Annotated[AnyReceiver, Field(discriminator="type")], ...] = ()
    metrics: MetricsSettings = MetricsSettings()
    rules: Rules = Field(default_factory=dict, validate_default=True)

    _rules_over_defaults = field_validator("rules", mode="before")(_over_defaults)


def load_config(path: Path | None) -> Config:
    if path is None:
        return Config()
    with naming(path):
        return validate(Config, parse_toml(read_text(path)), path.parent)


def named(sections: Sequence[_Section]) -> Iterator[tuple[str, _Section]]:
    """Each section with a name of its own: as given or its type, numbered from the second on."""
    uses: Counter[str] = Counter()
    for section in sections:
        name = section.name or section.type
        uses[name] += 1
        yield (name if uses[name] == 1 else f"{name}-{uses[name]}"), section
