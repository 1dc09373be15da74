"""What a collector is. It only fetches: the runner owns schedule, timeout, backoff and health."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fabwatch.model.batch import Batch, Source
from fabwatch.model.secret_settings import SecretSettings
from fabwatch.model.settings import Period
from fabwatch.model.source_health import Exclusion, SourceHealth
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import HostEntry, Port, Topology


@dataclass(frozen=True, slots=True)
class CollectorContext:
    """What the daemon gives every collector."""

    clock: Callable[[], float]
    interval: float
    hosts: Mapping[int, HostEntry] = field(default_factory=dict)
    host_pattern: re.Pattern[str] | None = None
    # The ends of links with an incident or on the watch list, the most urgent first.
    suspects: Callable[[], Sequence[Port]] = tuple
    plan: Topology | None = None  # The cabling that there should be.


class Collector(ABC):
    source: Source
    note: str | None = None  # How it reads its source, where that is worth saying.
    exclusion = Exclusion()

    @abstractmethod
    async def collect(self) -> Batch | list[Batch]:
        """Raise SourceError if nothing at all could be read."""

    async def batches(self) -> list[Batch]:
        read = await self.collect()
        return read if isinstance(read, list) else [read]

    def describe(self, health: SourceHealth) -> SourceHealth:
        """Add what only the collector knows to its health. It is called after every sweep."""
        is_set = self.exclusion.names or self.exclusion.devices
        return replace(health, note=self.note, exclusions=(self.exclusion,) if is_set else ())

    def expect_one_sweep(self) -> None:  # noqa: B027
        """From now on, wait a while for what would otherwise join the next sweep."""

    def sync_state(self, codec: StateCodec) -> None:  # noqa: B027
        """What it could not find again after a restart. Another thread calls it."""

    async def close(self) -> None:  # noqa: B027
        """End any process that the collector started."""


class CollectorSettings(SecretSettings):
    name: str | None = None  # In metrics and incidents. The default is the type.
    timeout: Period = 120.0  # For one sweep.

    def build(self, name: str, context: CollectorContext) -> Collector:
        raise NotImplementedError


def read_files(folder: Path, names: tuple[str, ...]) -> dict[str, str]:
    """The text of those files that can be read. One that cannot never hides the others."""
    texts = {}
    for name in names:
        try:
            texts[name] = (folder / name).read_text(errors="replace")
        except OSError:
            continue
    return texts
