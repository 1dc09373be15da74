"""Rereads a cabling plan that has circuit switches, whose cross-connects change."""

from collections.abc import Callable
from pathlib import Path

from fabwatch.collectors.base import Source
from fabwatch.model.topology import Topology
from fabwatch.runtime.files import Version, version_of
from fabwatch.util.errors import InputError
from fabwatch.util.tasks import DaemonThreadExecutor


class PlanFile(Source[Topology]):
    note = "reread when it changes"

    def __init__(self, path: Path, loaded: Topology, load: Callable[[Path], Topology]) -> None:
        self._read = load
        self._path, self._loaded, self._reader = path, loaded, DaemonThreadExecutor()
        self._seen: Version | None = None
        self._version: Version | None = None

    async def collect(self) -> Topology:
        return await self._reader.call(self._load)

    def _load(self) -> Topology:
        # A file that changed since the last sweep may be only half written.
        before, self._seen = self._seen, version_of(self._path)
        if before == self._seen != self._version:
            plan = self._read(self._path)
            if not plan.links:
                raise InputError(f"{self._path}: it lists no links")
            self._loaded, self._version = self._loaded if plan == self._loaded else plan, before
        return self._loaded
