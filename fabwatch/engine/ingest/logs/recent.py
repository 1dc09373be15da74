"""The latest log lines of each port and node, which incidents take as evidence."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from fabwatch.engine.common.port_arrays import Part
from fabwatch.model.log_line import LogLine
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Indices

FABRIC = ""  # The place of a subnet manager's lines that name nothing.
_MAX_PER_PLACE = 32
_MAX_LINES = 10_000

Place = int | str  # A port, a node's name, or FABRIC.


@dataclass(eq=False, slots=True)
class Located:
    """A line with the ports that it is about: one, all of a device's, or none."""

    line: LogLine
    time: float  # Its own, unless it has none or the future's.
    node: str
    ports: tuple[int, ...] = ()
    incidents: set[int] = field(default_factory=set)  # Those whose timeline has it.

    @property
    def last_time(self) -> float:
        is_own = self.line.time == self.time
        return self.line.last_time if is_own and self.line.last_time else self.time

    @property
    def places(self) -> tuple[Place, ...]:
        return self.ports or (self.node,)


class RecentLines(Part):
    def __init__(self) -> None:
        self._at: dict[Place, list[Located]] = {}  # The place that has been quiet longest first.
        self.new: list[Located] = []  # This step's, in order of time.

    def __bool__(self) -> bool:
        return bool(self._at)

    def sync_state(self, codec: StateCodec) -> None:
        lines = sorted({x for each in self._at.values() for x in each}, key=lambda x: x.time)
        stored = codec.rows("lines", Located, lines)
        if codec.loading:
            self._keep(stored)

    def erase(self, ports: Indices) -> None:
        for port in ports.tolist():
            self._at.pop(port, None)

    def add(self, lines: list[Located]) -> None:
        # Trimming waits for a step, so that every line is seen at least once.
        for place in {place for each in self.new for place in each.places} & self._at.keys():
            own = self._at[place]
            if len(own) > _MAX_PER_PLACE:  # A storm of one type must not push out the others.
                rare = {x.line.type: x for x in own[:-_MAX_PER_PLACE]}.values()
                own[:-_MAX_PER_PLACE] = sorted(rare, key=lambda x: x.time)
        excess = sum(map(len, self._at.values())) - _MAX_LINES if self.new else 0
        while excess > 0:
            excess -= len(self._at.pop(next(iter(self._at))))
        self.new = lines
        self._keep(lines)

    def attach(self, located: Located, port: int) -> None:
        """Give a port a line that named only its node."""
        if located not in self._at.get(port, ()):
            self._at[port] = [*self._at.get(port, ())[1 - _MAX_PER_PLACE :], located]
            located.ports += (port,)

    def at(self, places: Iterable[Place]) -> Iterator[Located]:
        return iter(dict.fromkeys(x for place in places for x in self._at.get(place, ())))

    def ports_since(self, time: float) -> list[int]:
        return [x for x, each in self._at.items() if isinstance(x, int) and each[-1].time > time]

    def _keep(self, lines: Iterable[Located]) -> None:
        for each in lines:
            for place in each.places:
                self._at[place] = self._at.pop(place, [])
                self._at[place].append(each)
