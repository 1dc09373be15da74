"""The config keys that describe the fabric. Loading them imports no source or receiver."""

import tomllib
from collections.abc import Callable, Mapping
from functools import cache
from importlib.resources import files
from itertools import starmap
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from fabwatch.formats.hostlist import parse_patterns, parse_racks
from fabwatch.formats.infiniband.ib_names import HostPattern, Namer
from fabwatch.formats.logs.shapes import LogShape
from fabwatch.formats.tables.cable_headers import CableList
from fabwatch.model.rules import Override, Rules
from fabwatch.model.settings import ConfigPath, Settings
from fabwatch.model.topology import Topology
from fabwatch.runtime.files import Warn, load_hosts, load_topology, log_warning
from fabwatch.util.errors import ParseError


@cache
def _defaults() -> Mapping[str, Any]:
    defaults: dict[str, Any] = {}
    for file in files("fabwatch_rules").iterdir():
        if file.name.endswith(".toml"):
            defaults |= tomllib.loads(file.read_text(encoding="utf-8"))
    return defaults


def _over_defaults(given: object, validate: Callable[[object], Rules]) -> Rules:
    rules = validate(_merged(_defaults(), given))
    rules.mark_configured(given)
    overrides = tuple(starmap(_with_host_lists, enumerate(rules.override, 1)))
    return rules.model_copy(update={"override": overrides})


def _with_host_lists(number: int, override: Override) -> Override:
    names = {}
    for key, parse in (("nodes", parse_patterns), ("rack", parse_racks)):
        try:
            names[key] = (given := getattr(override, key)) and parse(given)
        except ParseError as error:
            raise ValueError(f"override[{number}].{key}: {error}") from None
    expanded: Override = override.model_copy(update=names)
    return expanded


def _merged(base: object, over: object) -> object:
    if isinstance(base, Mapping) and isinstance(over, Mapping):
        return {**base, **{key: _merged(base.get(key), value) for key, value in over.items()}}
    return over


class FabricConfig(Settings):
    # The fabric's name, which is shown in alerts and is part of every incident's `key`.
    fabric: str = Field(default="default", min_length=1)
    topology: ConfigPath | None = None  # The cabling plan.
    # Headers and words of the cabling plan that fabwatch does not know.
    cable_list: CableList = Field(default_factory=CableList)
    hosts: ConfigPath | None = None  # The hosts table, which names adapters by their GUIDs.
    # A regular expression that finds the host's name in an adapter's description.
    host_pattern: HostPattern | None = None
    routes: ConfigPath | None = None  # Saved forwarding tables, for when no collector reads them.
    log_shape: tuple[LogShape, ...] = ()  # Kinds of log line that the site adds.
    # Thresholds and cost assumptions.
    rules: Rules = Field(default_factory=dict, validate_default=True)

    _rules_over_defaults = field_validator("rules", mode="wrap")(_over_defaults)

    def namer(self, warn: Warn = log_warning) -> Namer:
        return Namer(None, load_hosts(self.hosts, warn) if self.hosts else {}, self.host_pattern)

    def load_plan(self, path: Path, warn: Warn = log_warning) -> Topology:
        return load_topology(path, warn, self.namer(warn), self.cable_list)

    def jobs_tables(self) -> list[Path]:
        return []

    def pace_tables(self) -> list[Path]:
        return []
