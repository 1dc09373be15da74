"""The ports that have left the fabric, and the indices that they leave free for new ones."""

import math
from collections.abc import Collection, Iterable

from fabwatch.model.state_codec import StateCodec
from fabwatch.util.units import DAY

_RETENTION = 7 * DAY  # A host that is back from repair within this still has its baselines.


class RetiredPorts:
    def __init__(self) -> None:
        self.retired: dict[int, float] = {}  # When each port left.
        # Readers that subtract one snapshot from another must see an index empty before it is
        # given away, so it waits here until the next release.
        self._emptied: list[int] = []
        self._free: list[int] = []

    def sync_state(self, codec: StateCodec) -> None:
        ports = codec.value("retired", set[int], set(self.retired))
        times = codec.pairs("retired_at", int, float, self.retired)
        # A port that was stored without a time gets one at the next `update`.
        self.retired = {port: times.get(port, math.inf) for port in ports}
        self._emptied = codec.value("emptied", list[int], self._emptied)
        self._free = codec.value("free", list[int], self._free)

    @property
    def vacant(self) -> set[int]:
        return {*self._emptied, *self._free}

    def update(self, now: float, gone: Iterable[int]) -> bool:
        """Record all the ports that are gone now. Return whether any of them is new."""
        before = self.retired
        self.retired = {port: min(before.get(port, now), now) for port in set(gone) - self.vacant}
        return bool(self.retired.keys() - before.keys())

    def reactivate(self, ports: Iterable[int]) -> bool:
        back = self.retired.keys() & ports
        for port in back:
            del self.retired[port]
        return bool(back)

    def release_indices(self, now: float, needed: Collection[int]) -> list[int]:
        """Free the indices that the last call emptied. Return those that are emptied now."""
        self._free = sorted(self.vacant, reverse=True)
        overdue = (port for port, since in self.retired.items() if now - since >= _RETENTION)
        self._emptied = [port for port in overdue if port not in needed]
        for port in self._emptied:
            del self.retired[port]
        return self._emptied

    def pop_free(self) -> int | None:
        return self._free.pop() if self._free else None
