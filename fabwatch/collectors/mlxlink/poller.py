"""Polls the queued ports in the background, within limits on rate and concurrency."""

import asyncio
import logging
import math
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fabwatch.collectors.mlxlink.tool import PollTarget, Tool
from fabwatch.model.batch import Row
from fabwatch.model.topology import Port
from fabwatch.util.errors import SourceError
from fabwatch.util.tasks import cancel
from fabwatch.util.units import duration_text, plural, printable

_FIRST_TRIES = 4  # Failures after which the first call stops waiting.
_MAX_FAILURES = 40  # Failures in a row. Ports are shuffled, so this is more than one dead node.
_MAX_IDLE = 1.0  # Seconds.

log = logging.getLogger(__name__)


class PollQueue:
    """Chooses the next port. Suspect links go first, but get at most every other poll."""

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


class RateLimit(NamedTuple):
    per_second: float
    parallel: int
    revisit: float


class Poller:
    def __init__(self, tool: Tool, limit: RateLimit, clock: Callable[[], float]) -> None:
        self._tool, self._limit, self._clock = tool, limit, clock
        self.queue = PollQueue(limit.revisit)
        self._tasks: set[asyncio.Task[None]] = set()
        self._slots, self._tried = asyncio.Semaphore(limit.parallel), asyncio.Event()
        self._arrived: dict[str, tuple[Row, float]] = {}
        self._has_ber: dict[str, bool] = {}  # Whether each port's last poll gave error counts.
        self._failed: dict[str, str] = {}  # The error of each port whose last poll failed.
        self._failures = 0
        self._seconds: float | None = None  # The average duration of a poll.
        self._first_read: str | None = None

    @property
    def failing(self) -> int:
        """The number of ports whose last poll failed."""
        return len(self._failed)

    async def begin(self) -> None:
        """Start polling if it has not begun, and wait until it is known whether the tool works."""
        if not self._tasks:
            self._tasks.add(asyncio.create_task(self._dispatch()))
        await self._tried.wait()

    def drain(self) -> list[tuple[Row, float]]:
        """Return each port's latest reading since the last call, with its time."""
        arrived, self._arrived = list(self._arrived.values()), {}
        if (
            not arrived
            and self._failed
            and (not self._first_read or self._is_failing(_MAX_FAILURES))
        ):
            reason = next(reversed(self._failed.values()))
            raise SourceError(
                f"no port could be read, of the {len(self.queue):,} to poll: {reason}"
            )
        return arrived

    def describe(self, ports: int) -> str:
        """Describe the progress in round numbers, since every change of the note is logged."""
        count, suspects, revisit = len(self.queue), self.queue.suspects, self._limit.revisit
        rate = min(self._limit.per_second, self._limit.parallel / max(self._seconds or 1, 1e-3))
        to_suspects = min(suspects / revisit, rate / 2)
        apart = max((count - suspects) / (rate - to_suspects), revisit)
        often = max(suspects / to_suspects if suspects else 2 / rate, revisit)
        note = (
            f"raw BER of {count:,} of {plural(ports, 'port')} can be read, each about"
            f" every {_roughly(apart)} and suspect links every {_roughly(often)}"
        )
        if len(self._has_ber) >= count:
            note += f"; {sum(self._has_ber.values()):,} gave error counts on their last poll"
        elif self._first_read:
            note += f"; the first round is under way, and {self._first_read}"
        if self._failed:
            note += f"; cannot read {next(iter(self._failed.values()))}"
        return note

    def set_targets(self, targets: tuple[PollTarget, ...]) -> None:
        self.queue.set_targets(targets)
        keys = {target.port.identity for target in targets}
        self._has_ber = {key: has for key, has in self._has_ber.items() if key in keys}
        self._failed = {key: why for key, why in self._failed.items() if key in keys}

    async def close(self) -> None:
        await cancel(*self._tasks)

    def _is_failing(self, times: int) -> bool:
        """Whether that many different ports have failed, and that many polls in a row."""
        return min(self._failures, len(self._failed)) >= min(times, len(self.queue))

    async def _dispatch(self) -> None:
        gap = 1 / self._limit.per_second
        while True:
            await self._slots.acquire()
            # A port becomes due as time passes, so there is no event to wait for.
            while (target := self.queue.next(self._clock())) is None:  # noqa: ASYNC110
                await asyncio.sleep(min(gap, _MAX_IDLE))
            task = asyncio.create_task(self._poll(target))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            await asyncio.sleep(gap)

    async def _poll(self, target: PollTarget) -> None:
        key, began = target.port.identity, time.monotonic()
        try:
            row = await self._tool.read(target)
        except Exception as error:  # One port must not stop the polls of the others.
            if not isinstance(error, SourceError) and not self._failures:
                log.exception("mlxlink: unexpected failure on %s", target.port)
            self._failures += 1
            self._has_ber[key], self._failed[key] = False, printable(f"{target.port}: {error}")
        else:
            self._arrived[key], self._failures = (row, self._clock()), 0
            self._has_ber[key] = "corrected_bits" in row.counters
            self._failed.pop(key, None)
            gave = "gave error counts" if self._has_ber[key] else "was read, with no error counts"
            self._first_read = self._first_read or f"{target.port} {gave}"
        finally:
            self.queue.done(target)
            self._slots.release()
        took = time.monotonic() - began
        self._seconds = took if self._seconds is None else 0.95 * self._seconds + 0.05 * took
        if self._first_read or self._is_failing(_FIRST_TRIES):
            self._tried.set()


def _roughly(seconds: float) -> str:
    number, unit = duration_text(seconds).split()
    return f"{float(f'{float(number):.2g}'):.0f} {unit}"
