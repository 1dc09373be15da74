"""Adds up one counter by the minute, and decides which ports count too much.

A window is bad if its rate is over the floor, and far above the peers' or over an absolute limit.
A port is reported once its bad windows have lasted, or keep coming back.
"""

from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.episodes import Episodes
from fabwatch.engine.common.port_arrays import Part, column
from fabwatch.engine.common.port_rows import PortRows
from fabwatch.engine.detectors.rates import outages
from fabwatch.engine.detectors.rates.comparison import Peers
from fabwatch.engine.detectors.rates.table import Measure
from fabwatch.engine.ingest.counters import CounterTrack
from fabwatch.engine.step import Step
from fabwatch.model.rules import Rules
from fabwatch.model.rules.counters import CounterRule
from fabwatch.model.rules.links import EpisodeWindow
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Bools, Doubles, Floats, Indices, anywhere, which
from fabwatch.util.units import DAY

_SAMPLES = 3
_LEAD = 0.3  # Of the hold: more than one sample, since a job's hosts are not all read at once.


class _Windows(NamedTuple):
    """The windows that have just closed, one for each of some rows."""

    rows: Indices
    ports: Indices
    opened: Doubles
    closed: Doubles
    counts: Floats
    rate: Floats

    @property
    def seconds(self) -> Floats:
        return (self.closed - self.opened).astype(np.float32)

    def only(self, chosen: Bools) -> "_Windows":
        return _Windows._make(each[chosen] for each in self)


class RateHistory(PortRows):
    """One counter. Only the ports where it has moved lately have a row. Rates are per second."""

    count = column(np.float32, 0)  # In the open window.
    opened = column(np.float64, np.nan)  # NaN while there is nothing to follow.
    rate = column(np.float32, 0)  # In the latest window.
    # What the port usually counts. The first two are as of `counted_at`, and fade from then on.
    mean = column(np.float32, 0)
    peak = column(np.float32, 0)
    counted_at = column(np.float64, -np.inf)
    past = column(np.float32, 0)
    learnt = column(np.float32, 0)  # The seconds behind `past`.
    # The present run of high windows.
    high_since = column(np.float64, np.nan)  # This includes windows that were excused.
    began = column(np.float64, np.nan)
    last = column(np.float64, -np.inf)
    run_count = column(np.float32, 0)
    run_windows = column(np.int32, 0)
    level = column(np.float32, np.nan)  # The rate in its bad windows.
    usual = column(np.float32, np.nan)  # The peers' rate. NaN if it has none.
    credit = column(np.float32, 0)  # Rises in bad windows and falls in others, from 0 to 1.
    lasts = column(np.bool_, False)
    recurs = column(np.bool_, False)
    warns = column(np.bool_, False)
    shared = column(np.bool_, False)  # It is over the absolute limit, and so are its job's others.

    def __init__(self, rules: Rules, measure: Measure) -> None:
        super().__init__()
        self._rules, self.measure = rules, measure
        self.episodes = Episodes(self._recurs)
        self._watched_since = np.inf
        self.jobs: dict[int, str] = {}  # Of the shared ports. A finding outlasts its job.

    def rule(self, rules: Rules) -> CounterRule:
        rule: CounterRule = getattr(rules.counter, self.measure.counter)
        return rule

    def _recurs(self, rules: Rules) -> tuple[EpisodeWindow, ...]:
        return rules.rates.recurs if (own := self.rule(rules).recurs) is None else own

    def parts(self) -> dict[str, Part]:
        return {"episodes": self.episodes}

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._watched_since = codec.value("watched_since", float, self._watched_since)
        self.jobs = codec.pairs("jobs", int, str, self.jobs)

    def add(self, step: Step, track: CounterTrack, window_age: float) -> None:
        """Add this step's samples to the window that opened `window_age` seconds ago."""
        self._watched_since = min(self._watched_since, step.now)
        if (ports := which(track.delta > 0)).size:
            rows = self.rows_for(ports)
            self.count[rows] += track.delta[ports]
            opened = track.at[ports] - np.maximum(track.span[ports], window_age)
            self.opened[rows] = np.where(np.isnan(self.opened[rows]), opened, self.opened[rows])

    def judge(self, step: Step, track: CounterTrack) -> None:
        """Close the windows of the ports that have been read, and judge them."""
        if (rows := which(track.at[self.port] > self.opened)).size:
            ports, opened, counts = self.port[rows], self.opened[rows], self.count[rows]
            closed = track.at[ports]
            rate = (counts / (closed - opened)).astype(np.float32)
            rate[outages.on_own_link(step, ports, opened)] = 0
            self.rate[rows], self.count[rows] = rate, 0
            self._judge_windows(step, track, _Windows(rows, ports, opened, closed, counts, rate))
            self.opened[rows] = np.where((rate > 0) | (self.credit[rows] > 0), closed, np.nan)
        self._expire(step, track)

    def _judge_windows(self, step: Step, track: CounterTrack, windows: _Windows) -> None:
        rows, peers = windows.rows, Peers(self._rules, step, track)
        high, bad, burst = np.zeros((3, len(rows)), np.bool_)
        rules = step.rules.at(windows.ports)
        rule = self.rule(rules)
        over = _is_over(step, windows.ports, windows.rate, rule.floor, rule.sprayed_floor)
        # A stray count after a flood is not more of the flood.
        over &= ~(windows.rate * rules.rates.times_usual < self.level[rows])
        if anywhere(over):
            high[over], bad[over], burst[over] = self._compare(step, peers, windows.only(over))
        self._learn(step, windows.only(~high & (windows.rate > 0)))
        # While something disturbs the fabric, a window shows neither what is usual nor a recovery.
        unclear = np.zeros(len(rows), np.bool_)
        if self.measure.follows_outages and anywhere(some := (windows.rate > 0) & ~bad):
            ports, opened = windows.ports[some], windows.opened[some]
            unclear[some] = outages.elsewhere(self._rules, step, ports, opened + np.inf, opened)
        self._remember(step, windows.only((windows.rate > 0) & ~unclear))
        self.counted_at[rows[unclear]] = windows.closed[unclear]
        # A narrow counter can fill before the hold is over, and shows nothing after that. If this
        # run took it most of the way, the run is taken to go on.
        filled = track.saturated[windows.ports] & (self.credit[rows] > 0)
        if anywhere(filled):
            filled &= self.run_count[rows] > track.last[windows.ports] / 2
            filled &= ~outages.on_own_link(step, windows.ports, windows.opened)
        self._add_credit(step, windows.only(~unclear | filled), (bad | filled)[~unclear | filled])
        self.high_since[rows[~high & (self.credit[rows] == 0)]] = np.nan
        if anywhere(bad):
            self._add_bad(windows.only(bad))
        if anywhere(bad | filled):
            self._confirm(step, peers, windows.only(bad | filled))
        self.episodes.end(lambda ports: np.isin(ports, windows.ports[~burst]))
        if anywhere(burst):
            self._add_bursts(step, peers, windows.only(burst))

    def _compare(self, step: Step, peers: Peers, windows: _Windows) -> tuple[Bools, Bools, Bools]:
        """Return which windows are high, which of those are bad, and which of those are bursts."""
        rows, ports, rate = windows.rows, windows.ports, windows.rate
        rule = step.rules.at(self.port).rates
        age = (step.now - self.counted_at).astype(np.float32)
        levels = np.maximum(self.rate, self.mean * np.exp(-age / rule.learn_for))
        peaks = np.maximum(self.rate, self.peak * np.exp(-age / rule.quiet))
        usual, limit, burst_limit = np.full((3, len(rows)), np.nan, np.float32)
        for chosen, alike in peers.alike(ports):
            level = peers.usual(alike, lambda x: self.of(levels, x))
            usual[chosen], limit[chosen] = level.common, peers.limit(level, ports[chosen])
            peak = peers.usual(alike, lambda x: self.of(peaks, x))
            burst_limit[chosen] = peers.limit(peak, ports[chosen])
        self.usual[rows] = usual
        stands_out = (rate > limit) | self._has_risen(step, windows, usual)
        excessive = self._is_excessive(step, ports, rate)
        high = stands_out | excessive
        starting = high & np.isnan(self.high_since[rows])
        self.high_since[rows[starting]] = windows.opened[starting]
        bad = high.copy()
        if self.measure.follows_outages and anywhere(high):
            since, opened = self.high_since[rows[high]], windows.opened[high]
            bad[high] = ~outages.elsewhere(self._rules, step, ports[high], since, opened)
        if self.measure.end_to_end and anywhere(bad):
            since = self.high_since[rows[high]]
            limits = peers.job_limits(ports[high], since, lambda x: self.of(levels, x))
            stands_out[high] &= rate[high] > limits
            # An adapter that was alone for a while keeps the blame, if others join it.
            stands_out |= high & (self.credit[rows] > _LEAD) & ~self.shared[rows]
            bad &= stands_out | excessive
            self.shared[rows[bad]] = (~stands_out & ~np.isnan(usual))[bad]
            self._note_jobs(step, ports[bad & self.shared[rows]])
        return high, bad, bad & (excessive | ~(rate <= burst_limit)) & ~self.shared[rows]

    def _note_jobs(self, step: Step, ports: Indices) -> None:
        for port in ports.tolist():
            for each in step.placement.traffic.on_host.get(step.wiring.node_of.item(port), ()):
                if not each.assumed:
                    self.jobs[port] = each.job.name

    def _has_risen(self, step: Step, windows: _Windows, usual: Floats) -> Bools:
        """Whether each rate is far above both the port's own past and its peers, if it has any."""
        rule, rows = step.rules.at(windows.ports).rates, windows.rows
        is_known = self.learnt[rows] >= rule.learn_for
        # With no peers, there is only its silence until now to go by.
        was_silent = np.isnan(usual) & (self.learnt[rows] == 0)
        is_known |= was_silent & (step.now - self._watched_since > rule.learn_for)
        risen: Bools = windows.rate > rule.times_usual * np.fmax(self.past[rows], usual)
        return risen & is_known

    def _is_excessive(self, step: Step, ports: Indices, rate: Floats) -> Bools:
        """Whether each rate is a fault whatever the peers count."""
        rule = self.rule(step.rules.at(ports))
        excessive = _is_over(step, ports, rate, rule.always, rule.sprayed_always)
        if rule.always_share is not None:
            excessive |= rate > rule.always_share * self.packet_rates(step, ports)
        return excessive

    def packet_rates(self, step: Step, ports: Indices) -> Floats:
        """Return the packets a second of which the counter counts a part. NaN if they are few."""
        readings, impact, direction = step.readings, self._rules.impact, self.measure.packets
        senders = ports if direction == "tx" else step.wiring.far[ports]
        load = readings.smooth_load[senders]
        rates = load * readings.bit_rate[senders] / np.float32(8 * impact.packet_bytes)
        if track := readings.sampled(f"{direction}_packets"):
            rates = np.fmax(rates, track.delta[ports] / track.span[ports])
        return np.where(load > impact.busy, rates, np.float32(np.nan))

    def _remember(self, step: Step, windows: _Windows) -> None:
        rule, rows, rate = step.rules.at(windows.ports).rates, windows.rows, windows.rate
        age = np.maximum(windows.closed - self.counted_at[rows], 0)
        gained = rate * -np.expm1(-windows.seconds / rule.learn_for)
        self.mean[rows] = self.mean[rows] * np.exp(-age / rule.learn_for) + gained
        self.peak[rows] = np.maximum(self.peak[rows] * np.exp(-age / rule.quiet), rate)
        self.counted_at[rows] = windows.closed

    def _learn(self, step: Step, windows: _Windows) -> None:
        rows, seconds = windows.rows, windows.seconds
        memory = step.rules.at(windows.ports).rates.memory
        self.learnt[rows] = np.minimum(self.learnt[rows] + seconds, memory)
        weight = np.minimum(seconds / self.learnt[rows], 1)
        self.past[rows] += (windows.rate - self.past[rows]) * weight

    def _add_credit(self, step: Step, windows: _Windows, bad: Bools) -> None:
        # A path's counter waits longer, so that the link which loses its packets is found first.
        samples = _SAMPLES + self.measure.end_to_end
        hold = step.rules.at(windows.ports).rates.hold
        share = np.minimum(windows.seconds * _SAMPLES / hold, 1) / samples
        rows = windows.rows
        starting = bad & (self.credit[rows] == 0) & ~self.lasts[rows]
        self.began[rows[starting]] = windows.opened[starting]
        self.run_count[rows[starting]] = self.run_windows[rows[starting]] = 0
        self.run_windows[rows] += bad
        credit = np.minimum(self.credit[rows] + np.where(bad, share, -share), 1)
        self.credit[rows] = np.where(credit < 1e-3, 0, credit)
        self.level[rows[(credit < 1e-3) & ~self.lasts[rows] & ~self.recurs[rows]]] = np.nan

    def _add_bad(self, windows: _Windows) -> None:
        rows, rate = windows.rows, windows.rate
        level = np.where(np.isnan(self.level[rows]), rate, self.level[rows])
        self.level[rows], self.last[rows] = level + (rate - level) / _SAMPLES, windows.closed
        self.run_count[rows] += windows.counts

    def _confirm(self, step: Step, peers: Peers, windows: _Windows) -> None:
        """Report the ports whose bad windows have lasted."""
        rows, rate, rule = windows.rows, windows.rate, self.rule(step.rules.at(windows.ports))
        lasts = self.credit[rows] > 0.99
        for each in which(lasts & ~self.lasts[rows]).tolist():
            lasts[each] = not self._may_be_chance(step, peers, rows[each], windows.seconds[each])
        warns = (lasts | self.lasts[rows]) & (self.level[rows] >= rule.warn)
        warns &= self.run_count[rows] >= rule.warn_count
        if step.is_final:  # One sample cannot tell a burst from a rate, so only an excess pages.
            enough = windows.counts >= _SAMPLES
            lasts |= enough
            warns |= enough & self._is_excessive(step, windows.ports, rate)
        new = lasts & ~self.lasts[rows]
        for port, count in zip(windows.ports[new], windows.counts[new], strict=True):
            self._drop_strays(port, count / step.rules.of(port).rates.times_usual)
        self.lasts[rows] |= lasts
        self.warns[rows] |= warns

    def _may_be_chance(self, step: Step, peers: Peers, row: int, seconds: float) -> bool:
        """Whether a run of long samples may be separate bursts, such as the peers have."""
        port, windows = self.port.item(row), self.run_windows.item(row)
        rules = step.rules.of(port)
        since = max(self._watched_since, step.now - self.episodes.memory(rules))
        size = self.run_count.item(row) / windows
        each = min(seconds * peers.bursts_per_second(self.episodes, port, size, since), 0.5)
        return bool(each**windows * DAY / seconds > rules.rates.run_chance)

    def _drop_strays(self, port: int, least: float) -> None:
        """Forget the far smaller bursts before a fault, which would make it seem to recur."""
        episodes = self.episodes
        episodes.drop((episodes.port == port) & (episodes.peak < least))
        if np.count_nonzero(episodes.port == port) < 2:
            episodes.recurring.pop(int(port), None)

    def _add_bursts(self, step: Step, peers: Peers, windows: _Windows) -> None:
        rows, ports, episodes = windows.rows, windows.ports, self.episodes
        episodes.add(
            step.rules, ports, windows.closed, windows.seconds, windows.counts, self.lasts[rows]
        )
        if not episodes.recurring:
            return
        for row, port in zip(rows.tolist(), ports.tolist(), strict=True):
            if bursts := episodes.recurring.get(port):
                rules = step.rules.of(port)
                rule = self.rule(rules)
                watched = min(max(step.now - self._watched_since, 1), episodes.memory(rules))
                self.recurs[row] = (
                    self.recurs[row]
                    or self.lasts[row]
                    or bursts.episodes >= (rule.always_bursts or np.inf)
                    or peers.chance_of_bursts(episodes, port, watched) < rules.rates.chance
                )
                is_large = self.level[row] >= rule.warn and bursts.total >= rule.warn_count
                self.warns[row] |= self.recurs[row] and is_large

    def _expire(self, step: Step, track: CounterTrack) -> None:
        quiet, episodes = step.rules.at(self.port).rates.quiet, self.episodes
        episodes.expire(step.rules, step.now, step.renewed)
        episodes.excuse(step.down_log.disturbed_at)
        if anywhere(self.lasts) or anywhere(self.recurs):
            # A counter that is stuck, or is no longer read, does not show that the fault is over.
            self.lasts &= (track.at[self.port] - self.last < quiet) | track.saturated[self.port]
            self.lasts &= step.now - track.at[self.port] < self._rules.incident.forget_after
            self.recurs &= np.isin(self.port, list(episodes.recurring))
            over = ~self.lasts & ~self.recurs
            self.warns[over], self.level[over & (self.credit == 0)] = False, np.nan
        if self.jobs:
            held = self.port[self.shared & (self.lasts | self.recurs | (self.credit > 0))]
            # A job's ports leave together, or the last to clear would seem to be at fault alone.
            jobs = {self.jobs[port] for port in held.tolist() if port in self.jobs}
            self.jobs = {port: job for port, job in self.jobs.items() if job in jobs}
        if anywhere(old := self.counted_at < step.now - 2 * quiet):
            self.drop(old & ~self.lasts & ~self.recurs & (self.count == 0))


def _is_over(
    step: Step, ports: Indices, rate: Floats, limit: float | None, sprayed: float | None
) -> Bools:
    """Whether each rate is over its limit. An adapter that sprays may have a limit of its own."""
    over: Bools = rate > (np.inf if limit is None else limit)
    if sprayed is None:
        return over
    return np.where(step.wiring.sprays[ports] & ~np.isnan(sprayed), rate > sprayed, over)
