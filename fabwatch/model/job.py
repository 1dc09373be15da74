"""A scheduler's job."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Job:
    name: str
    nodes: tuple[str, ...]
    gpus: int
    start: float | None = None
    end: float | None = None
    comm_share: float | None = None  # The part of a healthy step spent waiting on the fabric.
    checkpoint_seconds: float | None = None
    restart_seconds: float | None = None

    def runs_at(self, time: float) -> bool:
        return (self.start is None or self.start <= time) and (self.end is None or time < self.end)
