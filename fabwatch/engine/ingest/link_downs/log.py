"""Records each link down once, and whether a reboot, a shutdown or planned work explains it."""

from collections.abc import Sequence

import numpy as np

from fabwatch.engine.common.port_arrays import Part, PortArrays, column
from fabwatch.engine.ingest.link_downs.dating import date_downs
from fabwatch.engine.ingest.link_downs.link_state import (
    DownObservation,
    DownVerdict,
    LinkDownEvent,
    LinkDownHistory,
    LinkState,
)
from fabwatch.engine.ingest.link_downs.restarts import Restarts
from fabwatch.engine.ingest.logs.logs import Logs
from fabwatch.engine.ingest.readings import Readings
from fabwatch.model.batch import Batch
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Outage
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Doubles, Indices
from fabwatch.util.units import HOUR

_MAX_DATED = 4  # A late line is tried on this many of a link's latest downs.


class LinkDownLog(PortArrays):
    disturbed_at = column(np.float64, -np.inf)  # When the port's link was last down.
    booted_at = column(np.float64, -np.inf)

    def __init__(self, rules: Rules, interval: float) -> None:
        super().__init__()
        self._rules = rules
        self._together = self._soonest = max(rules.node_down.together, 2.5 * interval)
        self._recent: dict[LinkDownEvent, None] = {}  # Events whose verdict or end may change.
        self._pruned_at = -np.inf
        self._quick_at: dict[str, float] = {}  # The sources whose latest batch was quick, and when.
        self._unswept: set[int] = set()  # The links that have been down since their last sweep.
        self.state = LinkState(rules.incident.forget_after)
        self.restarts = Restarts(rules.node_down, self._together)
        self.histories: dict[int, LinkDownHistory] = {}
        self.changed: set[int] = set()  # Links whose history changed in this step.
        self.outages: dict[int, list[Outage]] = {}  # Unexplained, and ready to be priced.
        self.retrained: Indices = np.zeros(0, np.intp)  # Ports, in this step.

    def parts(self) -> dict[str, Part]:
        return {"state": self.state, "restarts": self.restarts}

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self.histories = codec.pairs("histories", int, LinkDownHistory, self.histories)
        self._unswept = codec.value("unswept", set[int], self._unswept)
        recent = codec.value("recent", set[tuple[int, float]], {x.key for x in self._recent})
        if codec.loading:
            losses = (event for history in self.histories.values() for event in history.losses)
            self._recent = dict.fromkeys(event for event in losses if event.key in recent)

    def note_batches(self, now: float, batches: Sequence[Batch]) -> None:
        """Note which sources have given only a few ports since their last sweep."""
        latest = self._quick_at | {x.source.name: now if x.is_quick else -np.inf for x in batches}
        self._quick_at = {name: at for name, at in latest.items() if now - at < self._soonest}

    def update(
        self,
        now: float,
        readings: Readings,
        logs: Logs,
        recabled: Indices,
        renewed: Indices,
        planned: Doubles,
    ) -> list[LinkDownEvent]:
        """Record this step's link downs, and return those that got a verdict.

        `planned` is, by port, the end of its latest maintenance or repair.
        """
        self.fit(readings.size)
        was_down = self.state.down.keys() - recabled.tolist()  # Those are other links now.
        self.state.forget(recabled)
        if readings.undone_resets.size:
            self.booted_at[readings.undone_resets] = -np.inf
        for port in renewed.tolist():
            self.histories.pop(port, None)
        withdrawn = {x for each in readings.withdrawn for x in self._withdraw(readings, *each)}
        if renewed.size:
            self._recent = {event: None for event in self._recent if event.link in self.histories}
        for observation in self.state.update(now, readings, logs):
            link = int(readings.wiring.link_of[observation.port])
            history = self.histories.setdefault(link, LinkDownHistory())
            if self._is_repeat(observation, history, readings):
                continue
            slack = max(self._together, readings.spacing.item(observation.port)) / 2
            # An end that counts its downs misses none, so it owes those that the other has seen.
            skew = self._rules.bad_readings.max_skew * readings.counts_downs(observation.port)
            self._recent |= dict.fromkeys(history.merge(link, observation, now, slack, skew))
        for link in self.state.down.keys() - was_down:
            self._record_down(now, link)
        self._follow_spacing(readings)
        before = {event: event.verdict for event in self._recent}
        for event in self._recent:
            self._track_downtime(now, event)
            self._explain_by_shutdown(event, readings)
            if event.verdict is DownVerdict.PENDING and planned[event.link] >= event.after:
                event.verdict = DownVerdict.EXPLAINED
        self.restarts.update(now, readings, self.state, self._recent)
        self.changed, self.outages, judged = withdrawn | set(renewed.tolist()), {}, []
        self.changed |= self._date(now, readings, logs)
        for event, verdict in before.items():
            if event.verdict is DownVerdict.PENDING:
                self._judge(now, event, readings)
            elif self._may_be_power_off(event, readings):
                self._explain_by_return(event, readings)
            if event.verdict is DownVerdict.UNEXPLAINED and not event.charged:
                self._charge(event)
            if event.verdict is not verdict or event.ended == now:
                self.changed.add(event.link)
            if event.verdict is not verdict and event.times:
                judged.append(event)
        self._record_disturbances(now, readings, was_down | self.state.down.keys())
        self._prune(now, readings)
        return judged

    def _date(self, now: float, readings: Readings, logs: Logs) -> set[int]:
        """Give downs the times of their lines. Either may come first."""
        if not logs.recent:
            return set()
        events = {x: None for x in self._recent if x.noticed == now}
        if logs.recent.new:  # OpenSM can keep lines in its buffer for long.
            wiring = readings.wiring
            nodes = [wiring.node_index[x] for x in {x.node for x in logs.recent.new} if x]
            links = wiring.link_of[wiring.ports_of_all(np.array(nodes, np.intp))].tolist()
            known = (self.histories[x].losses for x in sorted(self.histories.keys() & links))
            events |= {event: None for losses in known for event in losses[-_MAX_DATED:]}
        return date_downs(events, self.histories, logs.recent, readings.wiring, logs.max_skew)

    def _withdraw(self, readings: Readings, name: str, port: int, downs: int) -> list[int]:
        """Forget a link's last down, if only a counter that has gone back on it showed it."""
        link = readings.wiring.link_of.item(port)
        history = self.histories.get(link)
        if not history or history.losses[-1].reported != {f"{port} {name}": downs}:
            return []
        self._recent.pop(history.losses.pop(), None)
        if not history.losses:
            del self.histories[link]
        return [link]

    def _follow_spacing(self, readings: Readings) -> None:
        """Let downs be as far apart as a slow source's readings, and still come together."""
        spacing, far = readings.spacing.item, readings.wiring.far.item
        each = (min(spacing(x.link), spacing(far(x.link))) for x in self._recent)
        slowest = min(max(each, default=0), self._rules.bad_readings.longest_refresh)
        self._together = self.restarts.together = max(self._soonest, 1.25 * float(slowest))

    def _is_repeat(
        self, observation: DownObservation, history: LinkDownHistory, readings: Readings
    ) -> bool:
        """Whether a state shows a down again that the port's own counter has already counted."""
        port, downs = observation.port, readings.counters.get("link_downs")
        if observation.signal != "state" or not downs or not history.losses:
            return False
        is_still = downs.at[port] >= observation.by and downs.delta[port] == 0
        last, within = history.losses[-1], self._rules.bad_readings.returns_within
        counted = last.reported.keys() >= {f"{port} link_downs", f"{port} state"}
        return bool(is_still and counted and observation.by - last.by < within)

    def _record_down(self, now: float, link: int) -> None:
        history = self.histories.setdefault(link, LinkDownHistory())
        if history.losses and history.losses[-1] in self._recent:
            history.losses[-1].ended = None  # A counter showed it before the state did.
        else:
            since = self.state.down[link].since
            history.add(LinkDownEvent(link, since, since, 0, now))
            self._recent[history.losses[-1]] = None

    def _track_downtime(self, now: float, event: LinkDownEvent) -> None:
        if event.ended is None:
            history = self.histories.get(event.link)
            if event.link in self.state.down and history and history.losses[-1] is event:
                event.downtime = self.state.down[event.link]
            else:
                event.ended = now

    def _explain_by_shutdown(self, event: LinkDownEvent, readings: Readings) -> None:
        ends = event.link, readings.wiring.far.item(event.link)
        # A port that is being enabled can bounce once more as it trains.
        shut = max(map(self.state.disabled_until.item, ends)) > event.after - self._together / 2
        is_brief = event.verdict is DownVerdict.PENDING or event.seconds_seen_down < self._together
        if shut and is_brief and not self._precedes_shutdown(event, readings):
            event.verdict = DownVerdict.EXPLAINED

    def _precedes_shutdown(self, event: LinkDownEvent, readings: Readings) -> bool:
        """Whether a down is one of the flaps for which its link was then shut down."""
        ends = list(readings.wiring.ends(event.link))
        if event.by <= self.state.isolated_at(ends):
            return True
        shut_at = self.state.shut_at[ends].max()
        # A shutdown can show later than its own down, which is then the last before it.
        losses = self.histories.get(event.link, LinkDownHistory()).losses
        return any(event.by <= each.after < shut_at for each in losses)

    def _judge(self, now: float, event: LinkDownEvent, readings: Readings) -> None:
        if self._follows_restart(event, readings):
            event.verdict = DownVerdict.EXPLAINED
        elif not self._awaits_evidence(now, event, readings):
            event.verdict = DownVerdict.UNEXPLAINED

    def _may_be_power_off(self, event: LinkDownEvent, readings: Readings) -> bool:
        """Whether a long, unexplained down is of a host's only link, so no other shows it off."""
        is_long = event.seconds_seen_down >= self._rules.node_down.shortest_reboot
        if not is_long or event.verdict is not DownVerdict.UNEXPLAINED:
            return False
        wiring = readings.wiring
        end = wiring.ends(event.link)[0]
        return bool(wiring.on_host[end]) and len(wiring.ports_of(wiring.node_of[end])) == 1

    def _explain_by_return(self, event: LinkDownEvent, readings: Readings) -> None:
        """Explain a down if its host was silent from then on, and is back with reset counters."""
        end = readings.wiring.ends(event.link)[0]
        was_off = readings.reset_after[end] < event.by < readings.reset_by[end]
        if was_off and self._follows_restart(event, readings):
            event.verdict = DownVerdict.EXPLAINED

    def _follows_restart(self, event: LinkDownEvent, readings: Readings) -> bool:
        """Whether one end has just rebooted. A reset at both ends means counters were cleared."""
        rule, wiring = self._rules.node_down, readings.wiring
        ends = wiring.ends(event.link)
        for end in ends:
            far = wiring.far[end]
            reset = readings.reset_by[end]
            cleared = far != end and readings.reset_by[far] >= readings.reset_after[end] > -np.inf
            # A clear while no one was looking wipes out the signs of a reboot too.
            if cleared and not (readings.was_silent(end) and readings.was_silent(far)):
                continue
            if reset > event.after or readings.was_silent(end):
                self.booted_at[end] = reset
        booted = self.booted_at[list(ends)].max()
        if event.after > booted + rule.boot_grace:
            return False
        history = self.histories.get(event.link, LinkDownHistory())
        since_boot = [each for each in history.losses if each.by > booted - rule.boot_grace]
        return sum(each.times for each in since_boot) <= rule.boot_downs

    def _awaits_evidence(self, now: float, event: LinkDownEvent, readings: Readings) -> bool:
        wiring, rule = readings.wiring, self._rules.node_down
        ends, own = list(wiring.ends(event.link)), readings.rules.of(event.link)
        waited = now - event.noticed
        if self._quick_at:  # Time in which the link's node was not read is no evidence.
            waited = min(waited, readings.heard[ends].max() - event.by)
        is_confirmed = (
            self.state.up_at[ends].max() >= event.by and event.link not in self.state.down
        )
        if wiring.on_host[ends[0]]:
            ports = wiring.ports_of(wiring.node_of[ends[0]])
            heard = np.maximum(readings.heard[ports], readings.heard[wiring.far[ports]])
            is_confirmed = is_confirmed and 2 * np.count_nonzero(heard >= event.by) > len(ports)
            # After a gap, only the host's own counters can show that it rebooted meanwhile.
            is_unread = (
                -np.inf < readings.heard[ends[0]] < event.after + (event.by - event.after) / 2
            )
            if is_unread and waited < self._together < event.by - event.after:
                return True
            # A host with one link can show that it rebooted only once it answers again.
            if len(ports) == 1 and -np.inf < readings.heard[ends[0]] < event.by:
                history = self.histories.get(event.link, LinkDownHistory())
                pending = [each for each in history.losses if each.verdict is DownVerdict.PENDING]
                return (
                    sum(each.times for each in pending) <= rule.boot_downs
                    and waited < rule.longest_reboot
                    and event.seconds_seen_down < own.link_down.after
                )
        is_confirmed = is_confirmed or bool(readings.final[event.link])
        spacing = min(readings.spacing[ends].min(), self._rules.bad_readings.longest_refresh)
        settle = max(own.flap.settle, spacing if spacing > self._soonest else 0)
        return not is_confirmed and (waited == 0 or waited < 0.9 * settle)

    def _charge(self, event: LinkDownEvent) -> None:
        rule, seen = self._rules.impact, event.seconds_seen_down
        if event.times and (event.ended is not None or seen > rule.retry_budget):
            at_most = np.inf if event.ended is None else (event.ended - event.after) / event.times
            seconds = Range.across(lambda unseen: min(seen + unseen, at_most), rule.retrain)
            outage = Outage(event.link, event.after, event.by, event.times, seconds)
            self.outages.setdefault(event.link, []).append(outage)
            event.charged = True

    def _record_disturbances(self, now: float, readings: Readings, down: set[int]) -> None:
        far = readings.wiring.far
        # The errors of a link's training come with its next sweep, which must be excused too.
        down = down | self._unswept | {x.link for x in self._recent if x.noticed == now}
        self._unswept = down if self._quick_at else set()
        lost = np.array([*down], np.intp)
        if lost.size:
            self.disturbed_at[lost] = self.disturbed_at[far[lost]] = now
        if recoveries := readings.sampled("link_recoveries"):
            lost = np.concatenate([lost, recoveries.moved])
        self.retrained = np.concatenate([lost, far[lost]]) if lost.size else lost

    def _prune(self, now: float, readings: Readings) -> None:
        rules, boot = readings.rules, self._rules.node_down.longest_reboot
        self._recent = {
            event: None
            for event in self._recent
            if event.verdict is DownVerdict.PENDING
            or event.ended is None
            or now - event.noticed <= self._together
            or (now - event.ended <= boot and self._may_be_power_off(event, readings))
        }
        if now - self._pruned_at > HOUR:
            self._pruned_at = now
            oldest = now - max(x.within for each in rules.classes for x in each.flap.windows)
            self.histories = {
                link: history
                for link, history in self.histories.items()
                if history.losses[-1].by > oldest or link in self.state.down
            }
