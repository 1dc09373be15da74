"""The engine's and the sources' state, as named arrays in one file that is replaced whole.

At a start, a clock that is wrong looks the same as a long stop: both leave a gap in time. So a gap
is not trusted for a week. Until then, stored data does not age by the length of the gap, and the
checkpoint from before the gap is kept, to be restored if the clock goes back.
"""

import logging
import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fabwatch.model.state_codec import Arrays, StateCodec
from fabwatch.store import migrations
from fabwatch.store.folder import refuse_newer, set_aside, sync
from fabwatch.util.errors import FabwatchError
from fabwatch.util.units import DAY, HOUR, MINUTE, duration_text, iso_time

CLOCK_SLACK = 5 * MINUTE  # A smaller difference between the state's time and the clock is no gap.

# The wait after a write, as a multiple of the time that it took, so large fabrics are saved seldom.
_WAIT_FACTOR, _WAIT_FACTOR_AFTER_CHANGE = 200, 20
_MIN_WAIT = 60.0  # Seconds, if nothing has changed.
_TRUSTED_AFTER = 7 * DAY
# The arrays that stay valid when the clock has gone back. The only times in them say when a source
# last saw a cable, and a wrong one only delays forgetting that cable.
_TIMELESS = re.compile(
    r"""engine/(
        ports/(?!retired_at).* | incidents/.* | light/.* | tallies/.*
        | readings/(details|parts)\.json
        | degraded/(size\.json|best_.*)
        | ber_drift/lanes(\.json|/\w+/size\.json|/\w+/baseline/(?!aged_at).*)
        | maintenance/(before|peers)\.json
        | pricing/(hours|hours_stranded|incidents)\.json
    ) | link_events/last_row\.json | event_log/last_id\.json
    | sources/.*/(names|devices|cables|lids|port_guids|labels|scanned_at|absent|positions)\.json""",
    re.VERBOSE,
)

log = logging.getLogger(__name__)


class _Times(NamedTuple):
    time: float  # When it was written.
    resumed_at: float = -math.inf  # When the gap after `engine.before-gap.npz` ended.
    gaps: float = 0.0  # The total length of the gaps that are not trusted yet.


class ClockChange(NamedTuple):
    """The stored state does not fit the clock."""

    was: float  # The state's time.
    undone: bool  # The clock is back where it was before a gap, and so is the checkpoint.


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._path, self._before_gap = folder / "engine.npz", folder / "engine.before-gap.npz"
        self._written_at, self._took = -np.inf, 0.0
        self._has_changed = self._keep_old = self._is_ahead = False
        self._times = _Times(-math.inf)
        self.error: str | None = None  # Why the last write failed.
        version = 0
        with suppress(Exception), self._path.open("rb") as file:  # `load` reports any damage.
            version = int(np.load(file, allow_pickle=False)["format"])
        refuse_newer(self._path, version, _format())

    @property
    def time(self) -> float:
        """When the state in use was saved."""
        return self._times.time

    def age_limit(self, now: float) -> float:
        """Return the time by which stored data is aged: `now`, less any untrusted gaps."""
        return now - self._times.gaps * (now < self._times.resumed_at + _TRUSTED_AFTER)

    def undoes_fresh_gap(self, now: float) -> bool:
        """Whether a clock that reads `now` undoes a gap that has only just ended."""
        before, times = _read_times(self._before_gap), self._times
        is_fresh = times.time < times.resumed_at + CLOCK_SLACK
        return bool(before and is_fresh and _undoes_gap(now, before, times))

    def align(self, now: float, last_record: float | None) -> ClockChange | None:
        """Choose the checkpoint that fits the clock. If there is none, go by `last_record`."""
        saved, before, change = _read_times(self._path), _read_times(self._before_gap), None
        if before and (_undoes_gap(now, before, saved) if saved else not self._path.exists()):
            try:
                self._before_gap.replace(self._path)
            except OSError as error:
                raise FabwatchError(f"{self._before_gap}: {error.strerror}") from None
            if saved:
                change = ClockChange(saved.time, undone=True)
                log.warning(
                    "the state of %s was saved under a wrong clock: going back to that of %s",
                    *(iso_time(round(each.time)) for each in (saved, before)),
                )
            saved, before = before, None
        self._times = last = saved or _Times(min(last_record or now, now))
        self._written_at, self._keep_old, gap = -np.inf, False, now - last.time
        self._is_ahead = gap < -CLOCK_SLACK
        if self._is_ahead:  # Every sample until then would be ignored as late.
            log.error(
                "the state is from %s, so a clock is wrong: baselines and totals are kept,"
                " but flap history starts afresh",
                iso_time(last.time),
            )
            self._times = _Times(-math.inf, now)
            self._keep_old = not before or not last.time < before.time
            return ClockChange(last.time, undone=False)
        if gap > CLOCK_SLACK:
            log.warning(
                "nothing was seen in the %s since %s: the daemon was stopped, or the clock jumped",
                *(duration_text(gap), iso_time(round(last.time))),
            )
            self._keep_old = (
                not before
                or gap > abs(last.resumed_at - before.time)
                or now >= last.resumed_at + _TRUSTED_AFTER
            )
            resumed_at = now if self._keep_old else last.resumed_at
            self._times = _Times(last.time, resumed_at, now - self.age_limit(last.time))
        return change

    def load(self, restore: Callable[[StateCodec], None]) -> bool:
        """Migrate the arrays and pass them to `restore`. On False, discard whatever it did."""
        try:
            with self._path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
                refuse_newer(self._path, version := int(stored["format"]), _format())
                arrays = dict(stored)
            _migrate(arrays, self._path, version)
            if self._is_ahead:
                arrays = {name: x for name, x in arrays.items() if _TIMELESS.fullmatch(name)}
            restore(StateCodec(arrays, loading=True, crashed=not arrays.get("final")))
            return True
        except FileNotFoundError:
            return False
        except PermissionError as error:
            raise FabwatchError(f"{self._path}: {error.strerror}") from None
        except (FabwatchError, MemoryError):
            raise
        except Exception as error:  # Whatever the error is, it would stop every start.
            self.discard(str(error).partition("\n")[0])
            return False

    def discard(self, reason: str) -> None:
        set_aside(self._path, reason, "baselines and flap history start afresh")

    def is_due(self, changed: bool) -> bool:
        """Whether to write now. `changed` says that this step made a change worth saving soon."""
        self._has_changed |= changed
        wait = max(_WAIT_FACTOR * self._took, _MIN_WAIT)
        if self._has_changed or self.error:
            wait = _WAIT_FACTOR_AFTER_CHANGE * self._took
        return time.monotonic() - self._written_at >= wait

    def write(self, now: float, gather: Callable[[], Arrays], final: bool) -> None:
        """Replace the file. `final` says that no step will follow. A failure only sets `error`."""
        began, fresh = time.monotonic(), self._path.with_suffix(".new")
        times = self._times._replace(time=now)
        try:
            with fresh.open("wb") as file:
                np.savez(file, format=_format(), final=final, **times._asdict(), **gather())  # type: ignore[arg-type]
                file.flush()
                os.fsync(file.fileno())
            if self._keep_old and self._path.exists():
                self._path.replace(self._before_gap)
            self._keep_old = False
            fresh.replace(self._path)
            self._times, self._is_ahead = times, False
            if now >= times.resumed_at + _TRUSTED_AFTER:
                self._before_gap.unlink(missing_ok=True)
            sync(self._path.parent)
            self.error, self._has_changed = None, False
        except OSError as error:
            self.error = f"cannot write {self._path}: {error.strerror}"
        finally:
            with suppress(OSError):
                fresh.unlink()
            self._written_at = time.monotonic()
            self._took = self._written_at - began


def _format() -> int:
    return 1 + len(migrations.CHECKPOINT)


def _migrate(arrays: Arrays, path: Path, version: int) -> None:
    for number, migration in enumerate(migrations.CHECKPOINT[version - 1 :], version + 1):
        try:
            migration(arrays)
        except Exception as error:  # The file's checksums were right, so the migration is at fault.
            raise FabwatchError(
                f"cannot upgrade {path} to format {number}: {error}. The file has not been"
                " changed. Keep it, and report this as a bug in fabwatch"
            ) from error


def _undoes_gap(now: float, before: _Times, saved: _Times) -> bool:
    gap, back = saved.resumed_at - before.time, saved.time - now
    if gap < 0:  # The clock had gone back, and may have come this far just by running.
        return saved.time < before.time <= now + CLOCK_SLACK and back < gap / 2
    # The gap may have been a real stop that has nothing to do with this jump. Be strict, because
    # restoring the old file forgets everything that was learnt since.
    slack = HOUR if back > gap / 2 else 0
    return CLOCK_SLACK < back <= gap + CLOCK_SLACK and now < saved.resumed_at + slack


def _read_times(path: Path) -> _Times | None:
    with suppress(Exception), path.open("rb") as file:  # `load` says what is wrong with it.
        stored = np.load(file, allow_pickle=False)
        return _Times(**{name: float(stored[name]) for name in _Times._fields if name in stored})
    return None
