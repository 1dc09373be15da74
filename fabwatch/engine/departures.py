"""The ports that have left the fabric, and the indices that they leave free for new ones."""

from collections.abc import Collection, Iterable

from fabwatch.model.keeper import Keeper
from fabwatch.model.units import DAY

_REMEMBERED = 7 * DAY  # A host that is back from repair within this still has its baselines.


class Departures:
    def __init__(self) -> None:
        self.retired: set[int] = set()
        self._since: dict[int, float] = {}
        # Readers that subtract one snapshot from another must see an index empty before it is
        # given away, so it waits here for one round.
        self._emptied: list[int] = []
        self._free: list[int] = []

    def keep(self, keeper: Keeper) -> None:
        self.retired = keeper.value("retired", set[int], self.retired)
        self._since = keeper.pairs("retired_at", int, float, self._since)
        self._emptied = keeper.value("emptied", list[int], self._emptied)
        self._free = keeper.value("free", list[int], self._free)

    @property
    def vacant(self) -> set[int]:
        return {*self._emptied, *self._free}

    def note(self, now: float, gone: Iterable[int]) -> bool:
        """Given all that are gone now, say whether any is news."""
        before, self.retired = self.retired, set(gone) - self.vacant
        known = {port: at for port, at in self._since.items() if port in before}
        self._since = {port: known.get(port, now) for port in self.retired}
        return bool(self.retired - before)

    def welcome_back(self, ports: Iterable[int]) -> bool:
        back = self.retired.intersection(ports)
        self.retired -= back
        return bool(back)

    def vacate(self, now: float, needed: Collection[int]) -> list[int]:
        """Call it after `note`. It begins a round, and returns the indices that it empties."""
        self._free = sorted(self.vacant, reverse=True)
        overdue = (port for port in self.retired if now - self._since[port] >= _REMEMBERED)
        self._emptied = [port for port in overdue if port not in needed]
        self.retired.difference_update(self._emptied)
        return self._emptied

    def take_free(self) -> int | None:
        return self._free.pop() if self._free else None
