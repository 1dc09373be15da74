"""Tracks which jobs run on which hosts, and whether they are seen to send."""

import math
from dataclasses import replace

import numpy as np

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.common.statistics import copy_where
from fabwatch.engine.impact.traffic.flows import ASSUMED_JOB, Forwarding, PlacedJob, Traffic
from fabwatch.engine.impact.traffic.paths import Paths
from fabwatch.engine.impact.traffic.workloads import workload_of
from fabwatch.engine.ingest.readings import Readings
from fabwatch.model.job import Job, Outcome, RunKey
from fabwatch.model.routes import Routes
from fabwatch.model.rules import Rules
from fabwatch.model.snapshot import Inputs
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import Indices, largest, which
from fabwatch.util.memoize import memoized
from fabwatch.util.units import MINUTE

# A job that a fault kills is gone before the fault is confirmed, so it is remembered for a while.
_RETENTION = 20 * MINUTE
_NO_JOB = "so no job can be tied to it"


class Placement(PortArrays):
    busy_at = column(np.float64, -np.inf)  # When the port last carried a job's traffic.
    measured_at = column(np.float64, -np.inf)

    def __init__(self, rules: Rules, interval: float, wiring: Wiring) -> None:
        super().__init__()
        self._rules, self._interval, self._wiring = rules, interval, wiring
        self._given: tuple[Job, ...] | None = None
        self._routes: Routes | None = None
        self._placed: dict[RunKey, PlacedJob] = {}
        self._now = self._next_change = self._began = -math.inf
        self._unschedulable_since: dict[str, float] = {}
        self.drained: frozenset[str] = frozenset()  # By the wiring's names.
        self.traffic = Traffic(Paths(wiring), ())  # Of running and recently ended jobs.

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._now, self._began = codec.value("times", tuple[float, float], (self._now, self._began))
        runs = [(x.job, x.first_seen, x.ended) for x in self._placed.values()]
        for job, seen, ended in codec.value("jobs", list[tuple[Job, float, float]], runs):
            # Its hosts are found in the first step, whose wiring is always a new one.
            found = PlacedJob(job, workload_of(self._rules, job), np.zeros(0, np.intp), seen)
            self._placed.setdefault(job.key, replace(found, ended=ended))

    @property
    def knows_jobs(self) -> bool:
        return self._given is not None

    def update(
        self, now: float, readings: Readings, jobs: tuple[Job, ...] | None, routes: Routes | None
    ) -> None:
        rewired, before = readings.wiring is not self._wiring, self._now
        self._wiring, self._now = readings.wiring, now
        self._began = now if before == -math.inf else self._began
        self.fit(readings.size)
        np.putmask(self.busy_at, readings.load > self._rules.impact.busy, now)
        copy_where(self.measured_at, now, readings.loaded)
        if jobs is None:
            moved = self._assume_one_job(now)
        elif moved := rewired or jobs is not self._given or now >= self._next_change:
            self._place(before, now, jobs, rewired)
        paths, forwarding = self.traffic.paths, self.traffic.forwarding
        if rerouted := rewired or routes is not self._routes:
            paths = Paths(self._wiring) if rewired else paths
            followed = self._rules.impact.routing != "adaptive"
            forwarding = Forwarding(paths, routes) if routes and followed else None
        if moved or rerouted:
            self.traffic = Traffic(paths, list(self._placed.values()), forwarding)
        self._given, self._routes = jobs, routes

    def update_drained(self, now: float, inputs: Inputs) -> None:
        """A host counts as drained from the next list of jobs, since one may just have begun."""
        known, wiring = self._unschedulable_since, self._wiring
        since = self._unschedulable_since = {x: known.get(x, now) for x in inputs.unschedulable}
        for action in inputs.actions if since else ():
            if action.ended_at and action.target in since:  # The scheduler's list may be older.
                since[action.target] = max(since[action.target], action.ended_at)
        nodes = (wiring.find_node(x) for x, at in since.items() if at < now - inputs.jobs_age)
        self.drained = frozenset(wiring.nodes[x].name for x in nodes if x is not None)

    def why_unpriced(self, link: int) -> str | None:
        """Say why no job can be tied to a link, if none can."""
        is_unmeasured = not (self.knows_jobs or self._placed or self.measured_at[link] > -np.inf)
        return _why_unplaced(self.traffic, link, self.knows_jobs) or (
            f"The link's traffic is not measured, {_NO_JOB}." if is_unmeasured else None
        )

    def was_working(self, node: int, at: float) -> bool:
        """Whether a host had a job at that time or, with no job source, carried traffic."""
        if not self.knows_jobs:
            busy = self.busy_at[self._wiring.ports_of(node)]
            return bool(busy.size and busy.max() >= at - 2 * self._interval)
        jobs = (each for each in self.traffic.on_host.get(node, ()) if each.ran_in(at, at))
        return any(x.ended > self._now or x.job.outcome is not Outcome.COMPLETED for x in jobs)

    def sent_at(self, placed: PlacedJob) -> float:
        """When a job was last seen to send. -inf: never, or another job shares its hosts."""
        is_own = placed not in self.traffic.sharing
        return largest(self.busy_at[self.traffic.ports(placed)]) if is_own else -math.inf

    def is_sending(self, placed: PlacedJob, within: float) -> bool | None:
        """Whether a job has sent anything in that many intervals. None if nothing measured it."""
        ports, lately = self.traffic.ports(placed), self._now - within * self._interval
        if largest(self.measured_at[ports]) < lately:
            return None
        return largest(self.busy_at[ports]) >= lately

    def is_avoided(self, link: int) -> bool:
        """Whether a link carries nothing while those beside it do: no flow is routed over it."""
        wiring, lately = self._wiring, self._now - max(_RETENTION / 2, 2 * self._interval)
        ends = wiring.ends(link)
        for end in ends:
            if not self.busy_at.item(end) < lately <= self.measured_at.item(end):
                return False
        return any(largest(self.busy_at[wiring.parallel(end)]) >= lately for end in ends)

    def _place(self, before: float, now: float, jobs: tuple[Job, ...], rewired: bool) -> None:
        listed = _by_run(jobs)
        for key, placed in list(self._placed.items()):
            if key not in listed:
                placed.ended = min(placed.ended, now)
            if placed.ended < now - _RETENTION or placed.assumed:
                del self._placed[key]
            elif rewired:
                placed.hosts, placed.unmatched = self._hosts(placed.job)
        # A scheduler may first list a short job when it is over.
        oldest = max(self._began, min(before, now - _RETENTION / 2))
        for key, job in listed.items():
            known = self._placed.get(key)
            if not known and ((job.start or now) > now or (job.end or math.inf) <= oldest):
                continue
            if not known or known.job != job:
                hosts, unmatched = self._hosts(job)
                fresh = PlacedJob(job, workload_of(self._rules, job), hosts, now, unmatched)
                known = replace(fresh, first_seen=known.first_seen) if known else fresh
            known.ended = math.inf if job.runs_at(now) else job.end or now
            self._placed[key] = known
        changes = [time for job in jobs for time in (job.start, job.end) if time and time > now]
        self._next_change = min([now + _RETENTION, *changes])

    def _hosts(self, job: Job) -> tuple[Indices, tuple[str, ...]]:
        found = {name: self._wiring.find_node(name) for name in job.nodes}
        hosts = dict.fromkeys(node for node in found.values() if node is not None)
        unmatched = tuple(name for name, node in found.items() if node is None)
        return np.fromiter(hosts, np.intp), unmatched

    def _assume_one_job(self, now: float) -> bool:
        """With no job source, treat the busy hosts as one job. Return whether they changed."""
        wiring = self._wiring
        adapters = wiring.on_host & ~wiring.inside_host
        busy = adapters & (self.busy_at > now - max(_RETENTION / 2, 2 * self._interval))
        working = np.bincount(wiring.node_of[busy], minlength=len(wiring.nodes)) > 0
        hosts = which(working)
        placed = next(iter(self._placed.values()), None)
        if np.array_equal(hosts, placed.hosts if placed else ()):
            return False
        used = working[wiring.node_of] & adapters & wiring.current & (self.busy_at > -np.inf)
        job = Job(ASSUMED_JOB, (), int(np.count_nonzero(used)))
        since = placed.first_seen if placed else now
        placed = PlacedJob(job, workload_of(self._rules, job), hosts, since)
        self._placed = {job.key: placed} if hosts.size else {}
        return True


@memoized
def _why_unplaced(traffic: Traffic, link: int, knows_jobs: bool) -> str | None:
    wiring = traffic.paths.wiring
    cabled = wiring.peer[link] != NO_PEER and wiring.levels[wiring.node_of[link]] >= 0
    if not cabled and not wiring.on_host[link]:
        return f"The link's place in the fabric is unknown, {_NO_JOB}."
    if knows_jobs and wiring.nodes[wiring.node_of[end := wiring.ends(link)[0]]].nameless:
        port = wiring.ports[end]
        return f"Nothing says which host {port} is in, {_NO_JOB}. Add it to the hosts table."
    if traffic.matches_no_job:
        return f"No host of any job has a known port, {_NO_JOB}. Check their names."
    jobs = traffic.crossing(link)
    if jobs and not any(each.job.gpus or each.job.gpus_known for each in jobs):
        return f"The number of GPUs of job {jobs[0].job.name} is unknown."
    return None


def _by_run(jobs: tuple[Job, ...]) -> dict[RunKey, Job]:
    """Join the rows that share a name and a start, on different hosts, into one job."""
    runs: dict[RunKey, Job] = {}
    for job in jobs:
        part = runs.get(job.key)
        if part and part.end == job.end and part.nodes != job.nodes:
            nodes = tuple(dict.fromkeys(part.nodes + job.nodes))
            job = replace(part, nodes=nodes, gpus=part.gpus + job.gpus)
        runs[job.key] = job
    return runs
