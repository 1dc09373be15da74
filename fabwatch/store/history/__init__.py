"""Per-port history in Parquet: every sample at first, and coarser with age."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Port
from fabwatch.store.history.settings import HistorySettings

__all__ = ["History", "HistorySettings"]

if TYPE_CHECKING:
    from fabwatch.store.history.workers import Workers


class History:
    """Records one engine's ports, in a folder that no other process writes to."""

    def __init__(self, folder: Path, settings: HistorySettings) -> None:
        self._workers: Workers | None = None
        if settings.budget:
            from fabwatch.store.history import workers  # It imports pyarrow, which takes 0.2 s.

            self._workers = workers.Workers(folder, settings)

    @property
    def error(self) -> str | None:
        """Why history cannot be written now."""
        return self._workers.error if self._workers else None

    @property
    def bytes_used(self) -> int:
        """The size on disk, not counting damaged or newer files, which are never deleted."""
        return self._workers.archive.size if self._workers else 0

    @property
    def skipped(self) -> int:
        """How many samples came too fast, or were dropped while nothing could be written."""
        return self._workers.skipped if self._workers else 0

    def offer(self, snapshot: Snapshot, wait: bool = False, age_limit: float = math.inf) -> None:
        """Queue a snapshot for recording. If the queue is full, skip it, or block if `wait`.

        A skipped snapshot's counts join the next one's. `series` sees all that was waited for.
        """
        if self._workers:
            self._workers.offer(snapshot, age_limit, wait)

    def series(
        self, ports: Sequence[Port], start: float, end: float, points: int = 600
    ) -> list[dict[str, Any]]:
        """Return each port's `time` and known `values`. This blocks.

        All ports get the same times. A point stands for the time since the one before: it has a
        counter's rate per second over that time, and a gauge's worst value in it.
        """
        if not (self._workers and ports and start <= end):
            return [{"time": [], "values": {}} for _ in ports]
        identities = [port.identity.encode(errors="replace").decode() for port in ports]
        return self._workers.series(identities, start, end, max(points, 1))

    def close(self) -> None:
        """Write the rows that are in memory, waiting two seconds at most."""
        if self._workers:
            self._workers.close()
