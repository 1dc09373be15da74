"""Summarises a storm of lines in bounded memory."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from fabwatch.model.log_line import Endpoint, LogLine

_QUIET = 60.0  # Seconds without a like line that end a storm.


@dataclass(slots=True)
class _Storm:
    """Where in the summary the lines between its first and its last are, and where the last."""

    latest: float | None
    middle: int | None = None
    last: int | None = None


def summarise(lines: Iterable[LogLine], keep: int = 1000, places: int = 5000) -> list[LogLine]:
    """Keep the first `keep` lines, and after them fold those that differ only in time and text.

    Of like lines, the first and the last stay, and one with a `count` stands for those between.
    So the order holds, the counts add up, and a port's last line gives its last state. After
    `places` storms of one type, later lines join their port's last storm or, if it has had none,
    one that names no port.
    """
    kept: dict[int, LogLine] = {}
    storms: dict[object, _Storm] = {}
    begun: Counter[object] = Counter()
    for index, line in enumerate(lines):
        if index < keep:
            kept[index] = line
            continue
        kind = (line.type, line.origin)
        key: object = (kind, line.at, line.peer, line.code, line.reason, line.job)
        is_full = begun[kind] >= places
        if is_full and key not in storms:
            key, line = kind, replace(line, at=Endpoint(), peer=None)
        storm = storms.get(key)
        time = line.uptime if line.time is None else line.time
        if storm is None or (not is_full and abs((time or 0) - (storm.latest or 0)) > _QUIET):
            storms[key] = _Storm(time)
            begun[kind] += 1
        else:
            if storm.middle is None:
                storm.middle = storm.last
            elif storm.last is not None:
                kept[storm.middle] = _folded(kept[storm.middle], kept.pop(storm.last))
            storm.latest, storm.last = time, index
        kept[index] = line
    return list(kept.values())


def _folded(first: LogLine, then: LogLine) -> LogLine:
    return replace(first, count=first.count + then.count, last_time=then.last_time or then.time)
