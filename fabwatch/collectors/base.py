"""What a collector is. It only fetches: the runner owns schedule, timeout, backoff and health."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from fabwatch.model.batch import Batch, Source
from fabwatch.model.settings import Period, Settings
from fabwatch.model.topology import HostEntry


@dataclass(frozen=True, slots=True)
class Surroundings:
    """What the daemon gives every collector."""

    clock: Callable[[], float]
    interval: float
    hosts: Mapping[int, HostEntry] = field(default_factory=dict)


class Collector(ABC):
    source: Source
    note: str | None = None  # How it reads its source, where that is worth saying.

    @abstractmethod
    async def collect(self) -> Batch:
        """Raise SourceError if nothing at all could be read."""

    async def close(self) -> None:  # noqa: B027
        """End any process that the collector started."""


class CollectorSettings(Settings):
    name: str | None = None  # In metrics and incidents. The default is the type.
    timeout: Period = 120.0

    def build(self, name: str, surroundings: Surroundings) -> Collector:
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


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
