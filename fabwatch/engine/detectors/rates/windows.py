"""Adds up every counter by the minute, and remembers what each port usually counts.

All the counters share one table, so that a small fabric needs few NumPy calls. Only the ports where
a counter has moved lately have a row.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from fabwatch.engine.common.port_arrays import column
from fabwatch.engine.common.port_rows import PortRows
from fabwatch.engine.detectors.rates.outages import on_own_link
from fabwatch.engine.detectors.rates.table import MEASURES
from fabwatch.engine.ingest.counters import CounterTrack
from fabwatch.engine.step import Step
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Bools, Doubles, Floats, Indices, anywhere, which

_Ports = TypeVar("_Ports", int, Indices)

_PORTS = 1 << 32
_PORT_BITS = _PORTS - 1
_FIRST_KEYS = np.arange(len(MEASURES) + 1) * _PORTS


class Windows(NamedTuple):
    """The windows that have just closed. Rates are per second."""

    rows: Indices
    ports: Indices
    opened: Doubles
    closed: Doubles
    counts: Floats
    rate: Floats
    # For whoever judges them to fill in:
    high: Bools
    unclear: Bools  # While something disturbs the fabric, a window shows nothing of what is usual.

    def only(self, chosen: slice) -> "Windows":
        return Windows._make([each[chosen] for each in self])


class Counts(PortRows):
    """A row's `port` is a key, which has the counter's place in `MEASURES` in its high bits."""

    count = column(np.float32, 0)  # In the open window.
    opened = column(np.float64, np.nan)  # NaN while there is nothing to follow.
    rate = column(np.float32, 0)  # In the latest window.
    # What the port usually counts. The first two are as of `counted_at`, and fade from then on.
    mean = column(np.float32, 0)
    peak = column(np.float32, 0)
    counted_at = column(np.float64, -np.inf)
    past = column(np.float32, 0)
    learnt = column(np.float32, 0)  # The seconds behind `past`.

    def __init__(self) -> None:
        super().__init__()
        # Adding rows copies the table, so samples wait here until their windows close.
        self._pending: list[tuple[Indices, Floats, Doubles]] = []

    def sync_state(self, codec: StateCodec) -> None:
        """Each counter's rows are stored under its name."""
        self._add_pending()
        tables = []
        for number, measure in enumerate(MEASURES):
            own, (ports, rows) = codec.within(measure.counter), self.of_counter(number)
            columns = {name: getattr(self, name)[rows] for name in self._initial} | {"port": ports}
            tables.append({name: own.array(name, values) for name, values in columns.items()})
            tables[-1]["port"] = key(number, tables[-1]["port"])
        for name in self._initial if codec.loading else ():
            setattr(self, name, np.concatenate([each[name] for each in tables]))
        self.size = len(self.port)

    def forget(self, ports: Indices) -> None:
        self._add_pending()
        self.drop(np.isin(self.port & _PORT_BITS, ports))

    def add(self, number: int, track: CounterTrack, window_age: float) -> None:
        """Add a counter's samples to the windows that opened `window_age` seconds ago."""
        if (ports := track.moved).size:
            opened = track.at[ports] - np.maximum(track.span[ports], window_age)
            self._pending.append((key(number, ports), track.delta[ports], opened))

    def _add_pending(self) -> None:
        if not self._pending:
            return
        keys, counts, opened = map(np.concatenate, zip(*self._pending, strict=True))
        self._pending = []
        rows = self.rows_for(keys)
        np.add.at(self.count, rows, counts)
        first = which(np.isnan(self.opened[rows]))[::-1]  # A row's first sample is written last.
        self.opened[rows[first]] = opened[first]

    def close(self, step: Step) -> Windows | None:
        """Close the windows of the ports that have been read."""
        self._add_pending()
        if not (rows := which(self.opened > -np.inf)).size:
            return None
        ports, opened = self.port[rows] & _PORT_BITS, self.opened[rows]
        closed = opened.copy()
        for number, own in self.by_counter(rows):
            if track := step.readings.counters.get(MEASURES[number].counter):
                closed[own] = track.at[ports[own]]
        if len(read := which(closed > opened)) < len(rows):
            rows, ports, opened, closed = rows[read], ports[read], opened[read], closed[read]
        counts = self.count[rows]
        rate = (counts / (closed - opened)).astype(np.float32)
        rate[on_own_link(step, ports, opened)] = 0
        self.rate[rows], self.count[rows] = rate, 0
        self.opened[rows] = np.where(rate > 0, closed, np.nan)
        flags = np.zeros(len(rows), np.bool_)
        return Windows(rows, ports, opened, closed, counts, rate, flags, flags.copy())

    def by_counter(self, rows: Indices) -> Iterator[tuple[int, slice]]:
        """Yield each counter's place in `MEASURES`, and its part of these ascending rows."""
        starts = self.port[rows].searchsorted(_FIRST_KEYS).tolist()
        for number, (start, stop) in enumerate(pairwise(starts)):
            if start < stop:
                yield number, slice(start, stop)

    def learn(self, step: Step, windows: Windows) -> None:
        """Add the windows that have been judged to what their ports usually count."""
        counted, seconds = windows.rate > 0, (windows.closed - windows.opened).astype(np.float32)
        if (some := which(counted & ~windows.high)).size:
            rows, own = windows.rows[some], seconds[some]
            memory = step.rules.at(windows.ports[some]).rates.memory
            self.learnt[rows] = learnt = np.minimum(self.learnt[rows] + own, memory)
            past = self.past[rows]
            self.past[rows] = past + (windows.rate[some] - past) * np.minimum(own / learnt, 1)
        if (some := which(counted & ~windows.unclear)).size:
            rows, rate = windows.rows[some], windows.rate[some]
            rule = step.rules.at(windows.ports[some]).rates
            back = np.minimum(self.counted_at[rows] - windows.closed[some], 0)
            lost = rate * np.expm1(seconds[some] / -rule.learn_for)
            self.mean[rows] = self.mean[rows] * np.exp(back / rule.learn_for) - lost
            self.peak[rows] = np.maximum(self.peak[rows] * np.exp(back / rule.quiet), rate)
        self.counted_at[windows.rows[counted]] = windows.closed[counted]

    def of_counter(self, number: int) -> tuple[Indices, slice]:
        """Return the ports that have rows for a counter, and those rows."""
        rows = slice(*self.port.searchsorted(_FIRST_KEYS[number : number + 2]).tolist())
        return self.port[rows] & _PORT_BITS, rows

    def levels(self, step: Step, ports: Indices, rows: slice, of_bursts: bool) -> Floats:
        """Return each row's latest rate, or its fading mean or peak if that is higher."""
        rule = step.rules.at(ports).rates
        kept, seconds = (self.peak, rule.quiet) if of_bursts else (self.mean, rule.learn_for)
        back = (self.counted_at[rows] - step.now).astype(np.float32)
        levels: Floats = np.maximum(self.rate[rows], kept[rows] * np.exp(back / seconds))
        return levels

    def expire(self, step: Step, kept: list[int]) -> None:
        """Drop the rows that have long been quiet, but for these keys."""
        quiet = step.rules.every.rates.quiet
        if isinstance(quiet, np.ndarray):
            quiet = quiet[self.port & _PORT_BITS]
        if anywhere(old := self.counted_at < step.now - 2 * quiet):
            old[self.port.searchsorted(kept)] = False
            self.drop(old & (self.count == 0))


def key(number: int, ports: _Ports) -> _Ports:
    """Return the keys of these ports' rows for one counter."""
    return ports + number * _PORTS
