"""Gives each line a time and a node, and leaves out history that is too old to act on."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

from fabwatch.collectors.log.reader import Written
from fabwatch.collectors.sysfs import this_host
from fabwatch.model.log_line import LineType, LogLine, Origin
from fabwatch.util.hostnames import short_host
from fabwatch.util.units import DAY, MINUTE, duration_text, plural, printable

_MAX_AHEAD = 2.0  # Seconds. A later time is wrong, and the line is taken to have none.
_WRONG_CLOCK = 10 * MINUTE
_UNTIL_REBOOT = (LineType.GPU_LOST,)


def boot_time() -> float:
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


class Dater:
    def __init__(self, node: str | None, lookback: float) -> None:
        self._host, self._booted = this_host(), boot_time()
        self._node, self._lookback = node or self._host, lookback
        self._undated = 0
        self._wrong_times: dict[str, str] = {}  # By log, for its latest line.

    def earliest(self, started: float) -> float:
        """Return the time before which no history is wanted."""
        return min(started - self._lookback, self._booted)

    def date(self, lines: Iterable[LogLine], written: Written, started: float) -> Iterator[LogLine]:
        for line in lines:
            if line.at.node in (None, "localhost") and line.origin in (
                Origin.KERNEL,
                Origin.SWITCH,
            ):
                line = replace(line, at=line.at._replace(node=self._node))
            if (moment := self._time(line, written)) is None:
                self._undated += line.count
                continue
            # The engine ages every other line itself.
            is_old = line.type in _UNTIL_REBOOT and moment < written.after - DAY
            if not (written.is_history or is_old) or self._is_wanted(line, moment, started):
                yield line if moment == line.time else replace(line, time=moment, last_time=None)

    def notes(self) -> Iterator[str]:
        if self._undated:
            yield f"left out {plural(self._undated, 'undated line')} from before the first start"
        for log, error in list(self._wrong_times.items())[:1]:
            yield f"times in {printable(log)} are {error}: check `timezone` and the writer's clock"

    def _time(self, line: LogLine, written: Written) -> float | None:
        if line.time is not None:
            ahead, behind = line.time - time.time(), written.after - line.time
            if max(ahead, behind) > _WRONG_CLOCK and not written.is_job:
                words = f"{duration_text(abs(ahead))} {'ahead' if ahead > 0 else 'behind'}"
                self._wrong_times[written.log] = words
            else:
                self._wrong_times.pop(written.log, None)
            if ahead <= _MAX_AHEAD:
                return line.time
        # The kernel's clock drifts, and the file may be of another host or boot. So uptimes are
        # counted back from the file's last line, and never forward from this host's boot.
        last = written.last_uptime
        if line.uptime is not None and last is not None and line.uptime <= last:
            return max(written.by - (last - line.uptime), written.after)
        return None if written.is_history and line.origin is not Origin.JOB else written.by

    def _is_wanted(self, line: LogLine, moment: float, started: float) -> bool:
        if line.origin is Origin.KERNEL and short_host(line.at.node or "") == self._host:
            if moment < self._booted:
                return False
            if line.type in _UNTIL_REBOOT:
                return True
        return moment >= started - self._lookback
