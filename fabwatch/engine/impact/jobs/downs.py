"""Tracks the downs of a job's own links, and decides whether one of them killed the job.

The downs come from the link down log and not from findings, so no detector's threshold or merging
of incidents can change them.
"""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from fabwatch.engine.impact.traffic.flows import PlacedJob
from fabwatch.engine.impact.traffic.paths import Cut
from fabwatch.engine.ingest.counters import GAP_INTERVALS
from fabwatch.engine.ingest.link_downs.link_state import DownVerdict
from fabwatch.engine.step import Step
from fabwatch.model.job import Outcome
from fabwatch.model.kinds import Kind
from fabwatch.model.rules import Rules
from fabwatch.model.run import Bounce
from fabwatch.model.topology import Port, link_name
from fabwatch.util.arrays import Indices, largest, smallest, which
from fabwatch.util.units import MINUTE, duration_text, iso_time


class Down(NamedTuple):
    """A link went down `times` times in (`after`, `by`]. With 0, it was only found down."""

    link: int
    ports: tuple[Port, ...]
    on_host: bool  # A host's link, or `cut_off`: no other route takes its traffic.
    after: float
    by: float
    times: int
    explained: bool
    until: float  # The latest step that found it down, or -inf.
    inactive: bool = False  # In that step it was trained, but not Active.
    disabled: bool = False  # Someone shut it down.
    cut_off: bool = False  # It was the last way out of its switches.
    back_by: float = -math.inf  # The step that found it up again.
    has_detour: bool = False  # A parallel link between switches stayed up meanwhile.
    logged_at: float | None = None
    fault: str = ""  # What failed, if that was the link's device.
    avoided: bool = False  # The tables still route into it, but none of this job's traffic.

    def as_bounce(self) -> Bounce:
        return Bounce(self.ports, self.by, self.times, self.explained, self.after, self.logged_at)

    @property
    def link_name(self) -> str:
        return link_name(self.ports)

    @property
    def state(self) -> str:
        return (
            "trained but not Active" if self.inactive else "disabled" if self.disabled else "down"
        )

    @property
    def summary(self) -> str:
        at = iso_time(self.logged_at or round(self.by))
        if self.fault:
            return f"{self.fault}, at {at}"
        if self.cut_off:
            return f"{self.link_name} went down at {at}, and no other uplink worked"
        if not self.times:
            return f"{self.link_name} was {self.state} from {at}"
        then = f", and came back {self.state}" * self.inactive
        return f"{self.link_name} went down at {at}{then}"


class FailureEvidence(NamedTuple):
    """Evidence of when a job really stopped."""

    sent_at: float = -math.inf  # When it last sent traffic. Tracked from its first down.
    stale_since: float = math.inf  # When the scheduler stopped answering.


def changed_downs(step: Step, since: float) -> Iterator[tuple[str, Down]]:
    """Yield the downs that changed in this step or came after `since`, with stable names."""
    down_log, wiring = step.down_log, step.wiring
    histories, state = down_log.histories, down_log.state
    whole = down_log.changed & histories.keys()
    if since < math.inf:
        whole |= {link for link, each in histories.items() if each.losses[-1].by >= since}
    latest = set(wiring.link_of[down_log.retrained].tolist()) & histories.keys()
    disabled = _disabled_until(step)
    shut = {link for link, at in disabled.items() if at >= step.now - step.interval}
    latest |= shut & histories.keys()
    # An isolation need not take its link down, and an earlier down is no part of it.
    apart = {
        link
        for link in disabled
        if link not in histories
        or histories[link].losses[-1].by <= state.isolated_at(wiring.ends(link))
    }
    for link in sorted(whole | latest):
        losses, ports = histories[link].losses, wiring.end_ports(link)
        on_host, detour_from = wiring.reaches_host(link), _detour_from(step, link)
        for loss in losses if link in whole else losses[-1:]:
            is_down = link in state.down and loss is losses[-1]
            until = step.now if is_down else loss.downtime.seen if loss.downtime else -math.inf
            is_shut = loss is losses[-1] and link not in apart
            is_shut = is_shut and disabled.get(link, -math.inf) > max(loss.after, until)
            yield (
                loss.name,
                Down(
                    link,
                    ports,
                    on_host,
                    loss.after,
                    loss.by,
                    loss.times,
                    explained=loss.verdict is DownVerdict.EXPLAINED,
                    until=disabled[link] if is_shut else until,
                    inactive=until == step.now and link in state.inactive,
                    disabled=is_shut,
                    back_by=loss.ended or -math.inf,
                    has_detour=detour_from <= loss.after,
                    logged_at=loss.logged_at,
                ),
            )
    for link in state.down.keys() - histories.keys():  # A repair wipes a link's history.
        began = state.down[link].since
        yield f"{link} {began}", _down(step, link, (began, began), 0, False, step.now)
    for link in shut & apart:
        ends = wiring.ends(link)
        began = max(float(state.changed_at[list(ends)].max()), state.isolated_at(ends))
        down = _down(step, link, (began, began), 0, True, disabled[link])
        yield f"{link} disabled", down._replace(disabled=True)
    yield from _cut_offs(step)
    yield from _failed_devices(step)
    # In-band, nothing reports a dead leaf's host links: both their ends fall silent.
    for outage in down_log.restarts.outages.values():
        for link, times in outage.downs.items() if outage.is_down else ():
            if not times and link not in state.down:
                span = outage.after, outage.by
                yield f"{link} {outage.key}", _down(step, link, span, 0, True, step.now)


def _failed_devices(step: Step) -> Iterator[tuple[str, Down]]:
    """A log shows a device's failure even where no link is seen to go down."""
    faults = (x for x in step.findings if x.kind is Kind.DEVICE_FAULT)
    for fault in (member for each in faults for member in each.members or (each,)):
        if fault.harm and (at := fault.harm.since) is not None:
            down = _down(step, fault.harm.links[0], (at - 1, at), 0, False, step.now)
            yield f"{fault.subject.name} failed {at}", down._replace(fault=fault.summary)


def _cut_offs(step: Step) -> Iterator[tuple[str, Down]]:
    """Yield the last link to go down from each set of uplinks that are all dead."""
    down, last = step.down_log.state.down, dict[Cut, int]()
    for link in sorted(down, key=lambda each: (down[each].since, -each)):
        if trunk := step.placement.traffic.paths.trunk(link):
            last[trunk.wide] = link
    for cut, link in last.items():
        if not step.readings.working_gbps[cut.ports].any():
            history, since = step.down_log.histories.get(link), down[link].since
            span = min(history.losses[-1].after, since) if history else since, since
            found = _down(step, link, span, 0, False, step.now)
            yield f"{link} cut {since}", found._replace(on_host=True, cut_off=True)


def _disabled_until(step: Step) -> dict[int, float]:
    """Return until when each link was disabled. The link down log does not count that as down."""
    state, until = step.down_log.state, step.down_log.state.disabled_until
    if largest(until) == -np.inf:
        return {}
    shut = which(until == np.inf)
    has_changed = (state.changed_at[shut] > -np.inf) | state.was_isolation[shut]
    shut = shut[(state.up_at[shut] > -np.inf) & has_changed]
    links = np.union1d(np.fromiter(step.down_log.histories, np.intp), step.wiring.link_of[shut])
    times = np.maximum(until[links], until[step.wiring.far[links]]).clip(max=step.now)
    ever = times > -np.inf
    return dict(zip(links[ever].tolist(), times[ever].tolist(), strict=True))


def _down(
    step: Step, link: int, span: tuple[float, float], times: int, explained: bool, until: float
) -> Down:
    wiring, (after, by) = step.wiring, span
    inactive = until == step.now and link in step.down_log.state.inactive
    ports, on_host = wiring.end_ports(link), wiring.reaches_host(link)
    detour = _detour_from(step, link) <= after
    return Down(
        link, ports, on_host, after, by, times, explained, until, inactive, has_detour=detour
    )


def _detour_from(step: Step, link: int) -> float:
    """Return since when a link parallel to a trunk has stayed up, or inf if none is up."""
    if step.wiring.reaches_host(link) or not (trunk := step.placement.traffic.paths.trunk(link)):
        return math.inf
    ports = trunk.wide.ports
    return smallest(step.down_log.disturbed_at[ports[step.readings.working_gbps[ports] != 0]])


def down_together(step: Step, link: int, after: float) -> list[int] | None:
    """List a trunk's links that have been down since then. None if no other way out was left."""
    if _detour_from(step, link) > after or not (trunk := step.placement.traffic.paths.trunk(link)):
        return None
    ports = trunk.wide.ports
    return [link, *step.wiring.link_of[ports[step.down_log.disturbed_at[ports] > after]].tolist()]


def touches(down: Down, placed: PlacedJob) -> bool:
    """Whether a down came while the job ran, or left one of its hosts without the link."""
    return placed.ran_in(down.after, max(down.by, down.until) if down.on_host else down.by)


def hosts_cut_by(step: Step) -> dict[int, Indices]:
    """For each dead port that routes still lead into, list the hosts whose jobs lose a route."""
    return {
        port: step.wiring.node_of[list(each.harm.links)]
        for each in step.findings
        if each.affected_ports and each.cut_off and each.harm and "state" in each.evidence
        for port in each.ports
    }


def fatal_down(
    rules: Rules, step: Step, placed: PlacedJob, downs: Collection[Down], signs: FailureEvidence
) -> Down | None:
    """Return the down that best explains a job's end: a host's link, a long one, the latest."""
    outcome, ended = placed.job.outcome, placed.ended
    if ended > step.now or outcome is Outcome.COMPLETED or has_vanished(rules, placed, signs):
        return None
    within, slack = rules.flap.job_fails_within, 2 * step.interval
    sent_at = min(signs.sent_at, ended)
    start = -math.inf if placed.job.start is None else placed.job.start
    found = []
    for down in downs:
        if is_undated(rules, step, down.after, down.by) or _is_sprayed_round(down, placed):
            continue
        if down.avoided:
            continue
        began, last = max(down.by, start), min(max(down.by, down.until), ended)
        # An aborted job can hang until its watchdog, its owner or its time limit ends it.
        may_hang = down.on_host and ended - began <= rules.impact.hang
        aborted = may_hang and last - began > rules.impact.retry_budget
        soon = ended - (last if may_hang else down.by) <= within
        # With no outcome it may have ended well, so only a new fault of a host's link counts.
        is_new = down.on_host and down.after < down.by and down.by >= start
        # Traffic is better evidence than timing: it stopped with the link, or it went on.
        stopped = sent_at <= min(down.by + rules.impact.retry_budget + slack, ended - within)
        never_back = placed.job.failed and down.until >= ended - slack
        hung = is_new and stopped and (sent_at >= down.after - slack or never_back)
        aborted = hung or (aborted and sent_at <= last + within)
        if placed.job.failed:
            fits = aborted or soon
        else:
            fits = is_new and (aborted or (soon and outcome is None))
        if fits:
            found.append(((down.on_host, aborted, not down.cut_off, down.by, -down.link), down))
    return max(found, key=lambda each: each[0])[1] if found else None


def why_uncertain(
    rules: Rules, step: Step, placed: PlacedJob, downs: Collection[Down], signs: FailureEvidence
) -> str | None:
    """Say why the fabric cannot be cleared for a job, although no down is blamed for its end."""
    if not downs:
        return None
    running, last = placed.ended > step.now, min(placed.ended, step.now)
    start, vanished = placed.job.start or -math.inf, has_vanished(rules, placed, signs)
    failed, completed = placed.job.failed, placed.job.outcome is Outcome.COMPLETED
    max_gap = max(MINUTE, GAP_INTERVALS * step.interval)
    for down in downs:
        if not (failed or vanished) and (down.until < down.by or not (down.on_host or down.fault)):
            continue  # A short down, or one with a way round, could only explain a job's end.
        if _is_sprayed_round(down, placed):
            continue
        if down.disabled and down.by < start and not failed:
            continue  # The host was put to work without it.
        if down.avoided and failed and last - down.by <= rules.flap.job_fails_within:
            return f"{down.summary}, but only adaptive routing could send the job's traffic there"
        if vanished and down.on_host and down.by >= signs.stale_since - rules.impact.hang:
            return f"{down.summary}, and the job ended while the scheduler did not answer"
        if down.fault and down.until >= last >= down.by:
            return f"fabwatch does not know if the job needs a failed device: {down.summary}"
        if down.on_host and down.until >= last >= down.by:
            when = f"is {down.state}" if running else f"was {down.state} as the job ended"
            return f"{down.link_name} {when}, and fabwatch does not know if the job needs it"
        lasted = min(down.until, last) - down.by
        if down.on_host and down.explained and down.times and lasted > rules.impact.retry_budget:
            return f"{down.summary}, in a shutdown or restart that outlasted the job's retries"
        # A gap in the readings hides how long it lasted, unless the job is seen to send again.
        hidden = down.back_by - down.until > max_gap
        went_on = completed or signs.sent_at >= down.back_by
        if down.on_host and down.by <= down.until < last and hidden and not went_on:
            return f"{down.summary}, and fabwatch did not see when it came back"
        is_near = failed and down.after < placed.ended_by and last <= down.by + rules.impact.hang
        if is_near and is_undated(rules, step, down.after, down.by):
            unseen = duration_text(down.by - down.after)
            return f"{down.link_name} went down at an unknown time, in {unseen} with no reading"
    return None


def _is_sprayed_round(down: Down, placed: PlacedJob) -> bool:
    return placed.workload.sprays and down.has_detour and not down.on_host


def has_vanished(rules: Rules, placed: PlacedJob, signs: FailureEvidence) -> bool:
    """Whether a job was gone when its scheduler answered again, so that its end has no time."""
    is_late = signs.stale_since + rules.flap.job_fails_within < placed.ended < math.inf
    return is_late and placed.job.outcome is None


def is_undated(rules: Rules, step: Step, after: float, by: float) -> bool:
    """Whether a down came in so long a gap that it cannot be tied to a job's end."""
    return by - after > max(rules.impact.hang, GAP_INTERVALS * step.interval)
