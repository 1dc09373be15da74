"""Decides which ports count too much of one counter.

A window is bad if its rate is over the floor, and far above the peers' or over an absolute limit.
A port is reported once its bad windows have lasted, or keep coming back. Windows are compared as
arrays, since a whole fabric may be over the floor. The few ports that stand out get a `Run`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.episodes import Episodes
from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.common.port_rows import sync_records
from fabwatch.engine.detectors.rates.comparison import PeerGroups, Peers
from fabwatch.engine.detectors.rates.outages import Disruptions, on_own_link
from fabwatch.engine.detectors.rates.table import MEASURES, Measure
from fabwatch.engine.detectors.rates.windows import Counts, Windows
from fabwatch.engine.step import Step
from fabwatch.model.rules import Rules
from fabwatch.model.rules.counters import CounterRule
from fabwatch.model.rules.links import EpisodeWindow
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Bools, Floats, Indices, anywhere, which
from fabwatch.util.units import DAY

_SAMPLES = 3
_LEAD = 0.3  # Of the hold: more than one sample, since a job's hosts are not all read at once.


@dataclass(slots=True)
class Run:
    """One port's present run of high windows."""

    port: int = 0
    high_since: float = math.inf  # This includes windows that were excused.
    began: float = math.nan
    last: float = -math.inf
    count: float = 0.0
    windows: int = 0
    level: float = math.nan  # The rate in its bad windows.
    usual: float = math.nan  # The peers' rate. NaN if it has none.
    credit: float = 0.0  # Rises in bad windows and falls in others, from 0 to 1.
    lasts: bool = False
    recurs: bool = False
    warns: bool = False
    shared: bool = False  # It is over the absolute limit, and so are its job's others.

    @property
    def is_reported(self) -> bool:
        return self.lasts or self.recurs


class _Bad(NamedTuple):
    is_excessive: bool
    is_burst: bool


class RateHistory(Part):
    """One counter's suspects. Rates are per second."""

    def __init__(self, rules: Rules, measure: Measure, counts: Counts, groups: PeerGroups) -> None:
        self._rules, self.measure, self._number = rules, measure, MEASURES.index(measure)
        self._counts, self._groups = counts, groups
        self.runs: dict[int, Run] = {}  # By port.
        self.episodes = Episodes(self._recurs)
        self.watched_since = math.inf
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
        runs = sync_records(codec.within("runs"), Run, list(self.runs.values()))
        self.runs = {run.port: run for run in runs}
        self.watched_since = codec.value("watched_since", float, self.watched_since)
        self.jobs = codec.pairs("jobs", int, str, self.jobs)

    def erase(self, ports: Indices) -> None:
        super().erase(ports)
        for port in ports.tolist() if self.runs else ():
            self.runs.pop(port, None)

    def judge(self, step: Step, windows: Windows, disruptions: Disruptions) -> None:
        """Judge the windows that have just closed, and fill in which are high or unclear."""
        ports, rate, runs, episodes = windows.ports, windows.rate, self.runs, self.episodes
        if self.measure.follows_outages and disruptions:
            windows.unclear[:] = (rate > 0) & disruptions.explain(ports, windows.opened)
        rule = self.rule(step.rules.at(ports))
        over = _is_over(step, ports, rate, rule.floor, rule.sprayed_floor)
        if not (runs or episodes.ongoing or anywhere(over)):
            return
        place = {port: at for at, port in enumerate(ports.tolist())}
        for port in runs.keys() & place.keys():
            # A stray count after a flood is not more of the flood.
            if rate.item(place[port]) * step.rules.of(port).rates.times_usual < runs[port].level:
                over[place[port]] = False
        peers = Peers(self._rules, step, self._groups, self._counts, self._number)
        bad = self._compare(step, peers, disruptions, windows, which(over))
        lasting = []
        for port in sorted(runs.keys() & place.keys()):
            run, at = runs[port], place[port]
            windows.unclear[at] &= port not in bad
            is_bad = self._add_window(step, run, windows, at, port in bad)
            if is_bad and self._confirm(step, peers, run, windows, at, bad.get(port)):
                lasting.append(port)
        for port in lasting:
            self._drop_strays(step, port, windows.counts.item(place[port]))
        bursts = [port for port, each in bad.items() if each.is_burst]
        episodes.end(lambda port: port in place and not (port in bad and bad[port].is_burst))
        for port in bursts:
            closed, count = windows.closed.item(at := place[port]), windows.counts.item(at)
            seconds = closed - windows.opened.item(at)
            episodes.add(step.rules, port, closed, seconds, count, runs[port].lasts)
        for port in episodes.recurring.keys() & bursts:
            self._judge_bursts(step, peers, runs[port])

    def _compare(
        self, step: Step, peers: Peers, disruptions: Disruptions, windows: Windows, over: Indices
    ) -> dict[int, _Bad]:
        """Start a run for each high window among those `over` the floor. Return the bad ones."""
        if not over.size:
            return {}
        ports, rate = windows.ports[over], windows.rate[over]
        usual, limit = rate * np.nan, rate * np.nan
        excessive = self._is_excessive(step, ports, rate)
        is_burst = rate > 0
        for chosen, alike in peers.alike(ports):
            level, own = peers.usual(alike), ports[chosen]
            usual[chosen], limit[chosen] = level.common, peers.limit(level, own)
            if anywhere(~excessive[chosen]):
                is_burst[chosen] = rate[chosen] > peers.limit(peers.usual(alike, True), own)
        stands_out = rate > limit
        if anywhere(~stands_out):
            stands_out |= self._has_risen(step, windows.rows[over], ports, rate, usual)
        windows.high[over] = is_high = stands_out | excessive
        for port, each in zip(ports.tolist(), usual.tolist(), strict=True) if self.runs else ():
            if port in self.runs:
                self.runs[port].usual = each
        if not (high := which(is_high)).size:
            return {}
        runs, opened = [], windows.opened[over[high]]
        for at, start in zip(high.tolist(), opened.tolist(), strict=True):
            if not (run := self.runs.get(port := ports.item(at))):
                run = self.runs[port] = Run(port, usual=usual.item(at))
            run.high_since = min(run.high_since, start)
            runs.append(run)
        since, excused = np.array([x.high_since for x in runs]), windows.unclear[over[high]]
        if anywhere(excused):
            excused = disruptions.explain(ports[high], opened, since)
        in_job = None
        if self.measure.end_to_end and anywhere(~excused):
            in_job = peers.job_limits(ports[high], since)
        bad = {}
        for index in which(~excused).tolist():
            run, at = runs[index], high.item(index)
            if in_job is not None:
                is_alone = stands_out.item(at) and rate.item(at) > in_job.item(index)
                # An adapter that was alone for a while keeps the blame, if others join it.
                is_alone = is_alone or (run.credit > _LEAD and not run.shared)
                if not (is_alone or excessive.item(at)):
                    continue
                run.shared = not (is_alone or math.isnan(run.usual))
                if run.shared:
                    self._note_job(step, run.port)
            is_large = excessive.item(at) or is_burst.item(at)
            bad[run.port] = _Bad(excessive.item(at), is_large and not run.shared)
        return bad

    def _note_job(self, step: Step, port: int) -> None:
        for each in step.placement.traffic.on_host.get(step.wiring.node_of.item(port), ()):
            if not each.assumed:
                self.jobs[port] = each.job.name

    def _has_risen(
        self, step: Step, rows: Indices, ports: Indices, rate: Floats, usual: Floats
    ) -> Bools:
        """Whether each rate is far above both the port's own past and its peers, if it has any."""
        rule, learnt = step.rules.at(ports).rates, self._counts.learnt[rows]
        # With no peers, there is only its silence until now to go by.
        was_silent = np.isnan(usual) & (learnt == 0)
        is_known = was_silent & (step.now - self.watched_since > rule.learn_for)
        risen: Bools = rate > rule.times_usual * np.fmax(self._counts.past[rows], usual)
        risen &= is_known | (learnt >= rule.learn_for)
        return risen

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
        rates: Floats = load * readings.bit_rate[senders] / (8 * impact.packet_bytes)
        if track := readings.sampled(f"{direction}_packets"):
            rates = np.fmax(rates, track.delta[ports] / track.span[ports])
        rates[~(load > impact.busy)] = np.nan
        return rates

    def _add_window(self, step: Step, run: Run, windows: Windows, at: int, is_bad: bool) -> bool:
        """Add one window to a run, and return whether it counts as bad."""
        opened, closed = windows.opened.item(at), windows.closed.item(at)
        is_filled = run.credit > 0 and self._has_filled(step, run, opened)
        if is_filled or not windows.unclear.item(at):
            self._add_credit(step, run, opened, closed, is_bad or is_filled)
        if run.credit:  # Its next window must close, even if it counts nothing.
            self._counts.opened[windows.rows.item(at)] = closed
        elif not windows.high.item(at):
            run.high_since = math.inf
        if is_bad:
            rate = windows.counts.item(at) / (closed - opened)
            run.level = rate if math.isnan(run.level) else run.level + (rate - run.level) / _SAMPLES
            run.last, run.count = closed, run.count + windows.counts.item(at)
        return is_bad or is_filled

    def _has_filled(self, step: Step, run: Run, opened: float) -> bool:
        """A narrow counter can fill before the hold is over, and shows nothing after that.

        If this run took it most of the way, the run is taken to go on.
        """
        track = step.readings.counters[self.measure.counter]
        if not (track.saturated.item(run.port) and run.count > track.last.item(run.port) / 2):
            return False
        return not on_own_link(step, np.array([run.port]), np.array([opened])).item()

    def _add_credit(self, step: Step, run: Run, opened: float, closed: float, bad: bool) -> None:
        # A path's counter waits longer, so that the link which loses its packets is found first.
        samples, hold = _SAMPLES + self.measure.end_to_end, step.rules.of(run.port).rates.hold
        share = min((closed - opened) * _SAMPLES / max(hold, 1e-9), 1) / samples
        if bad and not run.credit and not run.lasts:
            run.began, run.count, run.windows = opened, 0, 0
        run.windows += bad
        run.credit = min(run.credit + (share if bad else -share), 1)
        if run.credit > 1 - 1e-9:  # Shares do not add up exactly.
            run.credit = 1
        elif run.credit < 1e-3:
            run.credit, run.level = 0, run.level if run.is_reported else math.nan

    def _confirm(
        self, step: Step, peers: Peers, run: Run, windows: Windows, at: int, bad: _Bad | None
    ) -> bool:
        """Report a port whose bad windows have lasted. Return whether that is new."""
        rule, lasted = self.rule(step.rules.of(run.port)), run.lasts
        if run.credit > 0.99 and not lasted:
            seconds = windows.closed.item(at) - windows.opened.item(at)
            run.lasts = not self._may_be_chance(step, peers, run, seconds)
        run.warns |= run.lasts and run.level >= rule.warn and run.count >= rule.warn_count
        # One sample cannot tell a burst from a rate, so only an excess pages.
        if step.is_final and windows.counts.item(at) >= _SAMPLES:
            run.lasts, run.warns = True, run.warns or bool(bad and bad.is_excessive)
        return run.lasts and not lasted

    def _may_be_chance(self, step: Step, peers: Peers, run: Run, seconds: float) -> bool:
        """Whether a run of long samples may be separate bursts, such as the peers have."""
        rules = step.rules.of(run.port)
        since = max(self.watched_since, step.now - self.episodes.memory(rules))
        often = peers.bursts_per_second(self.episodes, run.port, run.count / run.windows, since)
        return min(seconds * often, 0.5) ** run.windows * DAY / seconds > rules.rates.run_chance

    def _drop_strays(self, step: Step, port: int, count: float) -> None:
        """Forget the far smaller bursts before a fault, which would make it seem to recur."""
        least, episodes = count / step.rules.of(port).rates.times_usual, self.episodes
        episodes.keep(port, own := [x for x in episodes.by_port.get(port, ()) if x.peak >= least])
        if len(own) < 2:
            episodes.recurring.pop(port, None)

    def _judge_bursts(self, step: Step, peers: Peers, run: Run) -> None:
        """Report a port whose bursts recur, unless its peers' do too."""
        rules, bursts = step.rules.of(run.port), self.episodes.recurring[run.port]
        rule = self.rule(rules)
        if not (run.is_reported or bursts.episodes >= (rule.always_bursts or math.inf)):
            watched = min(max(step.now - self.watched_since, 1), self.episodes.memory(rules))
            if not peers.chance_of_bursts(self.episodes, run.port, watched) < rules.rates.chance:
                return
        run.recurs = True
        run.warns |= run.level >= rule.warn and bursts.total >= rule.warn_count

    def expire(self, step: Step) -> None:
        """End the faults that are over, and the runs that came to nothing."""
        episodes, track = self.episodes, step.readings.counters.get(self.measure.counter)
        episodes.expire(step.rules, step.now, step.renewed)
        episodes.excuse(step.down_log.disturbed_at)
        for port, run in list(self.runs.items()) if track else ():
            assert track
            quiet, at = step.rules.of(port).rates.quiet, track.at.item(port)
            # A counter that is stuck, or is no longer read, does not show that the fault is over.
            run.lasts &= at - run.last < quiet or track.saturated.item(port)
            run.lasts &= step.now - at < self._rules.incident.forget_after
            run.recurs &= port in episodes.recurring
            if not run.is_reported:
                run.warns, run.level = False, run.level if run.credit else math.nan
                if (not run.credit and run.high_since == math.inf) or step.now - at > 2 * quiet:
                    del self.runs[port]
        if self.jobs:
            held = [x.port for x in self.runs.values() if x.shared and (x.is_reported or x.credit)]
            # A job's ports leave together, or the last to clear would seem to be at fault alone.
            jobs = {self.jobs[port] for port in held if port in self.jobs}
            self.jobs = {port: job for port, job in self.jobs.items() if job in jobs}


def _is_over(
    step: Step, ports: Indices, rate: Floats, limit: float | None, sprayed: float | None
) -> Bools:
    """Whether each rate is over its limit. An adapter that sprays may have a limit of its own."""
    over: Bools = rate > (np.inf if limit is None else limit)
    if sprayed is None or not anywhere(sprays := step.wiring.sprays[ports]):
        return over
    return np.where(sprays & ~np.isnan(sprayed), rate > sprayed, over)
