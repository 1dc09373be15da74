"""The latest value of each known leaf of one switch."""

from typing import Any, NamedTuple

from fabwatch.formats.gnmi.messages import Notification, leaves
from fabwatch.formats.gnmi.paths import LeafMapping, PathTable

MAX_LEAVES = 500_000
_KEYLESS = "interfaces/interface/"


class Leaf(NamedTuple):
    meaning: LeafMapping
    value: Any
    heard: float  # The arrival time. The switch's own timestamp can be days old if nothing changed.

    @property
    def text(self) -> str:
        return " ".join(str(self.value).replace("\0", " ").split()).strip('"')


class Leaves:
    def __init__(self, table: PathTable) -> None:
        self._table = table
        self._by_path: dict[str, Leaf] = {}

    def apply(self, notification: Notification, now: float) -> None:
        for gone in filter(None, notification.deletes):
            below = (f"{gone}/", f"{gone}[")
            for path in [x for x in self._by_path if x == gone or x.startswith(below)]:
                del self._by_path[path]
        for path, value in _with_keys(notification.updates):
            if isinstance(value, dict | list):
                for inner in leaves(path, value, self._table.key_names):
                    self._keep(*inner, now)
            elif value is not None:
                self._keep(path, value, now)

    def latest(self) -> list[Leaf]:
        return list(self._by_path.values())

    def _keep(self, path: str, value: Any, now: float) -> None:
        meaning = self._table.meaning(path)
        if meaning and (len(self._by_path) < MAX_LEAVES or path in self._by_path):
            self._by_path[path] = Leaf(meaning, value, now)


def best_text(found: list[Leaf], value: str) -> str:
    """Return the text of the best-ranked leaf that gives `value` and is not blank."""
    given = ((leaf.meaning.rank, leaf.text) for leaf in found if leaf.meaning.value == value)
    return min((each for each in given if each[1]), default=(0, ""))[1]


def _with_keys(updates: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Add the interface to the paths of a Ciena switch, which sends its name as a separate leaf."""
    if not (updates and updates[0][0].startswith(_KEYLESS)):
        return updates
    names = [str(value).strip('"') for path, value in updates if path.endswith("/name")]
    if len(names) != 1:
        return updates
    keyed = f"interfaces/interface[name={names[0]}]/"
    return [(path.replace(_KEYLESS, keyed, 1), value) for path, value in updates]
