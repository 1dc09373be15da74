"""Detects a link that keeps going down."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from fabwatch.engine.impact.jobs.downs import is_undated
from fabwatch.engine.ingest.link_downs.link_state import DownVerdict, LinkDownEvent, LinkDownHistory
from fabwatch.engine.step import Detector, Step
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Finding, Severity, TrafficEffect
from fabwatch.model.job import Outcome
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Verb, port_target
from fabwatch.model.rules import Rules
from fabwatch.model.rules.incidents import FlapRule, NodeDownRule
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wiring import NO_PEER
from fabwatch.model.wording import job_text
from fabwatch.util.records import replace
from fabwatch.util.units import duration_text, iso_time, rounded


@dataclass(slots=True)
class _Episode:
    """A link's downs since its penalty was last below the clearing level."""

    began: float
    last: float
    last_after: float = 0.0  # The last down came between this and `last`.
    killed: set[str] = field(default_factory=set)  # Names of the jobs that ended with a down.
    downs: int = 0
    seconds_down: float = 0.0
    penalty: float = 0.0
    flapping: bool = False
    boot_bounces: int = 0
    is_dated: bool = False  # A log gave `began`.
    last_logged: float | None = None
    counted_since: float | None = None  # If `downs` includes some that the history has dropped.


class FlapDetector(Detector):
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._episodes: dict[int, _Episode] = {}
        self._found: dict[int, tuple[object, Finding]] = {}  # By link, after what it was made from.

    def sync_state(self, codec: StateCodec) -> None:
        self._episodes = codec.value("episodes", dict[int, _Episode], self._episodes)

    def update(self, step: Step) -> Iterator[Finding]:
        down_log = step.down_log
        for link in down_log.changed:
            before = self._episodes.pop(link, None)
            history = down_log.histories.get(link, LinkDownHistory())
            booting = (
                _boot_bounces(history, self._rules.node_down) if _may_reboot(step, link) else ()
            )
            if episode := _latest_episode(history, step.rules.of(link).flap, booting):
                episode.killed = before.killed if before else set()
                self._episodes[link] = episode
        found, self._found = self._found, {}
        for link, episode in list(self._episodes.items()):
            rules = step.rules.of(link)
            rule = rules.flap
            penalty = episode.penalty * 0.5 ** ((step.now - episode.last) / rule.half_life)
            # One long outage is a link_down, with nothing to add once it is over.
            long = not episode.flapping and episode.seconds_down >= rules.link_down.after
            if (penalty < rule.clear_below or long) and link not in down_log.outages:
                del self._episodes[link]
                continue
            episode.killed |= self._killed_jobs(step, link, episode)
            is_quiet = link not in down_log.state.down and link not in down_log.outages
            facts = step.wiring, rules, episode, len(episode.killed), is_quiet
            known, finding = found.get(link, (None, None))
            if not (finding and is_quiet and facts == known):
                finding = self._finding(step, link, episode, penalty)
            elif finding.evidence["penalty"] != (faded := rounded(penalty)):
                finding = replace(finding, evidence={**finding.evidence, "penalty": faded})
            self._found[link] = facts, finding
            yield finding

    def _killed_jobs(self, step: Step, link: int, episode: _Episode) -> set[str]:
        """Return the jobs that ended just as their host's link went down."""
        until = episode.last + self._rules.flap.job_fails_within
        if step.now > until + 3 * step.interval or not step.wiring.reaches_host(link):
            return set()
        if is_undated(self._rules, step, episode.last_after, episode.last):
            return set()
        jobs = step.placement.traffic.crossing(link)
        return {
            x.job.name
            for x in jobs
            if x.ran_in(episode.last_after, episode.last)
            and x.ended <= until
            and x.job.outcome not in (Outcome.COMPLETED, Outcome.STOPPED)
        }

    def _finding(self, step: Step, link: int, episode: _Episode, penalty: float) -> Finding:
        wiring = step.wiring
        downtime = step.down_log.state.down.get(link)
        summary = f"{wiring.link_name(link)} went down "
        if episode.downs == 1:
            summary += "once"
        else:
            first = episode.counted_since or episode.began
            period = duration_text(max(episode.last - first, step.interval, 1))
            summary += f"{episode.downs:,} times in {period}"
        if downtime:
            summary += ", and is down now"
        if episode.killed:
            summary += f", and {', '.join(map(job_text, sorted(episode.killed)))} ended with it"
        warns = episode.flapping or bool(episode.killed)
        target = port_target(wiring, wiring.ends(link)[0])
        if warns:
            cause = "A marginal cable, connector or module: no restart or shutdown explains it."
            if wiring.peer[link] == NO_PEER:
                cause = "A marginal cable, connector or module, or a restart of its unknown peer."
            remedies = [Remedy(Verb.RESEAT_CABLE, target), Remedy(Verb.REPLACE_CABLE, target)]
            if _may_reboot(step, link) and episode.downs <= self._rules.node_down.boot_downs:
                summary += ", which may be a reboot of its unknown peer"
                remedies.insert(0, Remedy(Verb.CHECK_PEER_REBOOT, target))
        elif episode.downs > 1 and episode.boot_bounces:
            summary += ", probably as its unknown peer rebooted"
            cause = "One long outage and then brief ones, which is how a host's reboot looks."
            remedies = [Remedy(Verb.IGNORE_IF_REBOOT, target)]
        else:
            cause = "Unknown: no restart or shutdown explains it."
            fewest = min(window.downs for window in step.rules.of(link).flap.windows)
            again = "goes down again" if episode.downs + 1 >= fewest else "keeps going down"
            remedies = [Remedy(Verb.WATCH, target, f"it {again}")]
        lasting = downtime and downtime.seen - downtime.since > self._rules.impact.retry_budget
        return Finding(
            kind=Kind.FLAP,
            severity=Severity.WARNING if warns else Severity.INFO,
            subject=step.subject(link),
            ports=wiring.ends(link),
            began_at=episode.began,
            is_dated=episode.is_dated,
            summary=summary,
            cause=cause,
            remedies=tuple(remedies),
            evidence={
                "downs": episode.downs,
                "last_down_at": iso_time(episode.last_logged or episode.last),
                "seconds_seen_down": rounded(episode.seconds_down),
                "penalty": rounded(penalty),
            },
            harm=TrafficEffect(
                (link,),
                since=downtime.since if downtime and lasting else None,
                capacity_lost=Range.exactly(bool(lasting)),
                down=bool(lasting),
                outages=tuple(step.down_log.outages.get(link, ())),
            ),
        )


def _may_reboot(step: Step, link: int) -> bool:
    """Whether the other end is unknown, and so may be a host that reboots unseen."""
    return bool(step.wiring.peer[link] == NO_PEER and not step.wiring.on_host[link])


def _boot_bounces(history: LinkDownHistory, rule: NodeDownRule) -> set[LinkDownEvent]:
    """Return the brief downs soon after a long one: firmware and driver each retrain a link."""
    bounces: set[LinkDownEvent] = set()
    until, left = -math.inf, 0
    for event in sorted(history.losses, key=lambda each: each.by):
        if event.seconds_seen_down >= rule.shortest_reboot:
            until, left = (event.ended or event.by) + rule.boot_grace, rule.boot_downs - event.times
        elif event.by <= until and (left := left - event.times) >= 0:
            bounces.add(event)
    return bounces


def _latest_episode(
    history: LinkDownHistory, rule: FlapRule, booting: Container[LinkDownEvent]
) -> _Episode | None:
    """Replay a link's downs from the start, since an earlier verdict may have been revised."""
    max_downs = max(window.downs for window in rule.windows)
    losses = [x for x in history.losses if x.verdict is DownVerdict.UNEXPLAINED and x.times]
    episode: _Episode | None = None
    times: list[float] = []
    for event in sorted(losses, key=lambda each: each.by):
        down_times = _down_times(event, max_downs)
        if episode:
            episode.penalty *= 0.5 ** ((event.by - episode.last) / rule.half_life)
        if not episode or episode.penalty < rule.clear_below:
            episode = _Episode(down_times[0], event.by, downs=0 if episode else history.dropped)
            episode.counted_since = history.dropped_since if episode.downs else None
            if event.logged_at:
                episode.began, episode.is_dated = event.logged_at, True
        if event in booting:
            episode.boot_bounces += event.times
        else:
            times = sorted(times + down_times)[-max_downs:]
        points = event.times + event.seconds_seen_down / rule.time_down_per_point
        episode.penalty = min(episode.penalty + points, rule.max_penalty)
        episode.last_after, episode.last = event.after, event.by
        episode.last_logged = event.logged_at if event.times == 1 else None
        episode.downs += event.times
        episode.seconds_down += event.seconds_seen_down
        for window in () if episode.flapping else rule.windows:
            counted = [time for time in times if times[-1] - time <= window.within]
            if not episode.flapping and len(counted) >= window.downs:
                episode.flapping = True
                if len(counted) > episode.downs:
                    episode.began, episode.downs = counted[0], len(counted)
                    episode.is_dated = False
    return episode


def _down_times(event: LinkDownEvent, max_downs: int) -> list[float]:
    """Spread the downs that a counter reported together evenly between its two samples."""
    apart = (event.by - event.after) / event.times
    return [
        event.by - (back + 0.5) * apart for back in reversed(range(min(event.times, max_downs)))
    ]
