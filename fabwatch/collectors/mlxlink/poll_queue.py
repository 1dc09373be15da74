"""Chooses the next port to poll. Suspect links go first, but get at most every other poll."""

import math
import zlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from fabwatch.collectors.mlxlink.targets import PollTarget
from fabwatch.model.topology import Port


class PollQueue:
    def __init__(self, revisit: float) -> None:
        self._revisit = revisit
        # Each target and when it was last polled, by identity and oldest first.
        self._queue: OrderedDict[str, tuple[PollTarget, float]] = OrderedDict()
        self._suspects: list[str] = []
        self._suspects_turn = True
        self._busy: set[str] = set()  # A device answers one run of the tool at a time.

    def __len__(self) -> int:
        return len(self._queue)

    @property
    def suspects(self) -> int:
        return len(self._suspects)

    def set_targets(self, targets: Iterable[PollTarget]) -> None:
        """Replace the targets. A known port keeps its place, and new ones are shuffled."""
        visited = {key: at for key, (_, at) in self._queue.items()}
        fresh = {target.port.identity: target for target in targets}
        order = sorted(fresh, key=lambda x: (visited.get(x, -math.inf), zlib.crc32(x.encode())))
        self._queue = OrderedDict((x, (fresh[x], visited.get(x, -math.inf))) for x in order)
        self._suspects = [key for key in self._suspects if key in fresh]

    def prioritize(self, suspects: Sequence[Port]) -> None:
        keys = dict.fromkeys(port.identity for port in suspects)
        self._suspects = [key for key in keys if key in self._queue]

    def next(self, now: float) -> PollTarget | None:
        """Return a port that is due and whose device is free, if any. Pass it to `done` later."""
        suspect, regular = self._due_suspect(now), self._due_regular(now)
        key = suspect if suspect and (self._suspects_turn or not regular) else regular
        if key is None:
            return None
        self._suspects_turn = key != suspect
        target, _ = self._queue.pop(key)
        self._queue[key] = target, now
        self._busy.add(target.device)
        return target

    def done(self, target: PollTarget) -> None:
        self._busy.discard(target.device)

    def _due_suspect(self, now: float) -> str | None:
        for key in self._suspects:
            target, at = self._queue[key]
            if now - at >= self._revisit and target.device not in self._busy:
                return key
        return None

    def _due_regular(self, now: float) -> str | None:
        for key, (target, at) in self._queue.items():
            if now - at < self._revisit:
                break
            if target.device not in self._busy:
                return key
        return None
