"""Assesses what taking links out of service would do, for `what-if` and for alerts' cautions."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

import numpy as np

from fabwatch.engine.impact.cost.bandwidth import Bandwidth
from fabwatch.engine.impact.cost.losses import job_loss
from fabwatch.engine.impact.traffic.flows import ASSUMED_JOB, PlacedJob, Traffic
from fabwatch.engine.impact.traffic.paths import Paths
from fabwatch.engine.impact.traffic.up_down import lost_route
from fabwatch.engine.impact.traffic.workloads import workload_of
from fabwatch.model.actions import Guard
from fabwatch.model.controls import Silence
from fabwatch.model.estimate import NOTHING, Range, worse
from fabwatch.model.finding import Finding, Severity
from fabwatch.model.job import Job
from fabwatch.model.kinds import Kind
from fabwatch.model.rules import Rules
from fabwatch.model.subnet import Manager, ManagerState, Subnet
from fabwatch.model.topology import Port, Tier
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.model.wording import job_text, range_text
from fabwatch.util.arrays import Bools, Floats, Indices, which
from fabwatch.util.hostnames import NodeSelector
from fabwatch.util.units import list_some, plural

NO_MANAGER = "with no master subnet manager, nothing would be rerouted and no link would return"


class Safety(StrEnum):
    SAFE = "safe"
    PROBABLY = "probably"  # By the expected loss, but not by the high estimate.
    UNKNOWN = "unknown"
    UNSAFE = "unsafe"


@dataclass(frozen=True)
class Situation:
    """The fabric and its jobs, and how well they are known."""

    now: float
    traffic: Traffic
    gbps: Floats  # Each port's present rate, which is 0 for one that is down.
    up: Floats | None  # NaN is unknown. None: this is a plan, and its links are taken to be up.
    unseen: Indices  # Ports that are no longer read.
    enabled: Floats | None
    isolated: set[int]  # Both ends of each link.
    findings: Sequence[Finding]
    subnets: Sequence[Subnet]
    silences: Sequence[Silence]
    has_job_source: bool
    jobs_stale: bool
    unmanaged: Floats | None  # The `active` gauge, while a subnet has no master.
    isolation_unknown: str | None = None  # Why the links that others isolated are not known.

    @property
    def wiring(self) -> Wiring:
        return self.traffic.paths.wiring

    @cached_property
    def flapping(self) -> set[int]:
        """The flapping links, except those that have stayed down or were disabled."""
        links = self._links_with(Kind.FLAP) - self._links_with(Kind.LINK_DOWN)
        return {link for link in links if not self.disabled_ends(link)}

    @cached_property
    def lossy(self) -> set[int]:
        """The links whose errors reach packets."""
        return self._links_with(Kind.LINK_ERRORS)

    @cached_property
    def wrong_routes(self) -> Finding | None:
        """A fault in the routes that loses packets, while its link is still dead."""
        lossy = (x for x in self.findings if x.affected_ports and x.cut_off)
        return next((x for x in lossy if "state" not in x.evidence or self._has_dead_port(x)), None)

    def _has_dead_port(self, finding: Finding) -> bool:
        return not finding.ports or not self.gbps[list(finding.ports)].all()

    def _links_with(self, kind: Kind) -> set[int]:
        found = [x for x in self.findings if x.kind is kind and x.severity is not Severity.INFO]
        link_of = self.wiring.link_of
        return {link_of.item(port) for finding in found for port in finding.ports}

    def with_assumed_job(self, rules: Rules) -> "Situation":
        """If nothing says which jobs run, assume one on every host. That is the cautious choice."""
        if self.has_job_source or self.traffic.jobs:
            return self
        paths, wiring = self.traffic.paths, self.wiring
        adapters = wiring.on_host & ~wiring.inside_host & wiring.current  # Even with no cable.
        job = Job(ASSUMED_JOB, (), len(paths.adapters) or int(np.count_nonzero(adapters)))
        placed = PlacedJob(job, workload_of(rules, job), which(wiring.is_host), self.now)
        return replace(self, traffic=Traffic(paths, [placed]))

    def with_isolated(self, isolated: Sequence[Port] | str) -> "Situation":
        """Count these ports' links as down, though they read as up. A text: why none is known."""
        if isinstance(isolated, str):
            return replace(self, isolation_unknown=isolated)
        if not (ports := self.wiring.ends_of_all(isolated)):
            return self
        gbps = self.gbps.copy()
        gbps[ports] = 0
        return replace(self, gbps=gbps, isolated={*self.isolated, *ports})

    def disabled_ends(self, link: int) -> list[int]:
        enabled, ends = self.enabled, self.wiring.ends(link)
        shut = [] if enabled is None else [x for x in ends if enabled[x] == 0]
        return shut or [x for x in ends if x in self.isolated]

    def lacks_manager(self, links: Iterable[int]) -> bool:
        """Whether any of these links needs a subnet manager, and has no master."""
        active, far = self.unmanaged, self.wiring.far
        return active is not None and any(not np.isnan(active[[x, far[x]]]).all() for x in links)

    def in_use(self, links: Iterable[int]) -> list[int]:
        """Return the links that jobs use. A flapping link counts even while it is down."""
        return [link for link in links if self.gbps[link] > 0 or link in self.flapping]


@dataclass(frozen=True, slots=True)
class Removal:
    losses: dict[PlacedJob, Range]  # For every running job that it touches.
    aborted: list[PlacedJob]
    adapters_cut_off: Indices
    hosts_cut_off: list[str]  # Hosts with no adapter left.
    safety: Safety
    reasons: list[str]  # Why it is not safe.
    by_guard: dict[Guard, list[str]]  # The reasons on which an action is refused.


def assess(rules: Rules, situation: Situation, links: Collection[int]) -> Removal:
    paths, wiring = situation.traffic.paths, situation.wiring
    used, gbps = situation.in_use(links), situation.gbps.copy()
    for link in (link for link in used if not gbps[link]):
        beside = gbps[wiring.ports_of(wiring.node_of[link])].max(initial=0)
        gbps[[link, wiring.far[link]]] = beside or rules.link_errors.assumed_gbps
    removed = _both_ends(wiring, used)
    cut_off = paths.without(_cut_off, gbps > 0, removed)
    own = paths.adapters_of(np.unique(wiring.node_of[cut_off]))
    still_connected = wiring.node_of[np.setdiff1d(own[gbps[own] > 0], cut_off)]
    gone = np.setdiff1d(wiring.node_of[cut_off], still_connected)
    hosts = [wiring.nodes[host].name for host in gone.tolist()]
    losses = _losses(rules, situation, gbps, used)
    aborted = [placed for placed, loss in losses.items() if loss.low == 1]
    survivors = {placed: loss for placed, loss in losses.items() if loss.low < 1}

    aborts = [f"it would abort {_job_names(aborted)}"] if aborted else []
    dead = removed.copy()
    dead[cut_off] = True
    unmanaged, handovers = managers_lost(situation, dead)
    unmanaged = [NO_MANAGER] * situation.lacks_manager(used) + unmanaged
    parted = []
    if hosts:
        parted.append(f"it would cut off {plural(len(hosts), 'host')}: {list_some(hosts)}")
    elif isolated := int(np.count_nonzero(~removed[cut_off])):
        parted.append(f"{plural(isolated, 'adapter')} would have no path to the rest")
    elif faulty := _only_faulty_left(situation, gbps, used):
        fault = "flap" if situation.flapping.issuperset(faulty) else "flap or lose packets"
        parted.append(f"it would leave only links that {fault}: {_link_names(wiring, faulty)}")
    elif pair := paths.without(lost_route, gbps > 0, removed):
        names = " and ".join(wiring.nodes[leaf].name for leaf in pair)
        parted.append(f"{names} would have no route that goes up and then down, as a tree's do")
    objections = [*aborts, *unmanaged, *parted]
    if slowed := [x for x, loss in survivors.items() if loss.expected > rules.impact.safe_loss]:
        worst = max((losses[placed] for placed in slowed), key=lambda loss: loss.expected)
        whose = " for the worst hit" * (len(slowed) > 1)
        share = range_text(worst.to_json(), 100, "%")
        objections.append(f"it would slow {_job_names(slowed)} by {share}{whose}")
    unknowns = [*_unknown_links(situation, links), *_unknown_jobs(situation, used, cut_off)]
    if why := situation.isolation_unknown:
        unknowns.append(f"others may have isolated links: {why}")
    if wrong := situation.wrong_routes:
        unknowns.append(
            f"the routes are wrong already, so it may not be routed round. {wrong.summary}"
        )
    found = {
        Safety.UNSAFE: objections,
        Safety.UNKNOWN: unknowns,
        Safety.PROBABLY: [*handovers, *_risks(rules, survivors)],
    }
    safety = next((each for each, reasons in found.items() if reasons), Safety.SAFE)
    by_guard = {
        Guard.JOBS: aborts,
        Guard.MANAGER: unmanaged + handovers,
        Guard.HOSTS: parted,
        Guard.DATA: unknowns,
    }
    return Removal(losses, aborted, cut_off, hosts, safety, found.get(safety, []), by_guard)


def switches_parted(situation: Situation, links: list[int]) -> list[str]:
    """A switch may have hosts that no source lists, and nothing could reach it to undo this."""
    wiring, paths = situation.wiring, situation.traffic.paths
    usable = (situation.gbps > 0) & ~_both_ends(wiring, links)
    parts = paths.graph.components(usable[paths.edges[0]])
    pairs = (wiring.node_of[list(wiring.ends(x))].tolist() for x in links if paths.is_trunk[x])
    return [
        f"it is the last path between {wiring.nodes[near].name} and {wiring.nodes[far].name}"
        for near, far in pairs
        if parts[near] != parts[far]
    ]


def has_no_master(findings: Iterable[Finding]) -> bool:
    return any(x.kind is Kind.SUBNET_MANAGER and x.severity is Severity.CRITICAL for x in findings)


def managers_lost(situation: Situation, dead: Bools) -> tuple[list[str], list[str]]:
    """Describe each master behind these ports: first those with no standby, then the rest."""
    alone, relieved = [], []
    for subnet in situation.subnets:
        able = subnet.in_state(ManagerState.MASTER, ManagerState.STANDBY)
        left = [each for each in able if not _is_cut_off(situation, each, dead)]
        for master in (each for each in subnet.masters if each not in left):
            text = f"it would cut off the master subnet manager, {master}"
            if left:
                relieved.append(f"{text}; handing over to {left[0]} first would avoid that")
            else:
                alone.append(f"{text}, and leave no standby")
    return alone, relieved


def _is_cut_off(situation: Situation, manager: Manager, dead: Bools) -> bool:
    wiring = situation.wiring
    if (node := wiring.find_node(manager.node or "")) is None:
        return False
    ports = wiring.ports_of(node)
    ports = ports[((situation.gbps[ports] > 0) | dead[ports]) & ~wiring.inside_host[ports]]
    if not wiring.is_host[node]:
        return bool(ports.size and dead[ports[wiring.peer[ports] != NO_PEER]].all())
    # A port's GUID is its adapter's or, on older ones, that plus its number.
    guids = {x: (wiring.ports[x].guid, wiring.ports[x].number or 0) for x in ports.tolist()}
    own = [x for x, (guid, number) in guids.items() if guid == manager.guid]
    own = own or [x for x, (guid, number) in guids.items() if guid == manager.guid - number]
    return bool(dead[own or ports].any())


def unread(wiring: Wiring, up: Floats, unseen: Indices, ports: Indices) -> Indices:
    """Return the ports whose link's state is not being read at either end."""
    stateless = np.isnan(up[ports]) & np.isnan(up[wiring.far[ports]]) & ~wiring.inside_host[ports]
    return ports[stateless | np.isin(ports, unseen)]


def maintenance_names(silences: Iterable[Silence], now: float) -> NodeSelector | None:
    """Return a selector for the open maintenance windows, in which no fault is raised."""
    windows = (each for each in silences if each.maintenance and each.holds_at(now))
    patterns = [pattern for each in windows for pattern in each.patterns]
    return NodeSelector(patterns, ignore_case=True) if patterns else None


def in_maintenance(wiring: Wiring, names: NodeSelector | None, ports: Indices) -> list[int]:
    if names is None:
        return []
    ends = {port: (wiring.ports[end] for end in wiring.ends(port)) for port in ports.tolist()}
    return [port for port in ends if any(names.matches_port(x.node, x.port) for x in ends[port])]


def _job_names(jobs: Sequence[PlacedJob]) -> str:
    if any(placed.assumed for placed in jobs):
        return "any job that runs there"
    return list_some([job_text(placed.job.name, placed.job.title) for placed in jobs], 3)


def _losses(
    rules: Rules, situation: Situation, gbps: Floats, links: list[int]
) -> dict[PlacedJob, Range]:
    traffic, now, wiring = situation.traffic, situation.now, situation.wiring
    bandwidth = Bandwidth(rules.impact, traffic, now, gbps, dict.fromkeys(links, 0))
    losses: dict[PlacedJob, Range] = {}
    for link in links:
        fatal = wiring.reaches_host(link)
        for placed in traffic.crossing(link):
            if placed.ended > now:
                lost = Range.exactly(1) if fatal else bandwidth.lost(placed, link)
                loss = lost if lost.low == 1 else job_loss(wiring, placed, link, lost)
                losses[placed] = worse(losses.get(placed, NOTHING), loss)
    return losses


def _risks(rules: Rules, losses: dict[PlacedJob, Range]) -> Iterator[str]:
    limit = rules.impact.safe_loss
    if not (jobs := [placed for placed, loss in losses.items() if loss.high > limit]):
        return
    worst = max((losses[placed] for placed in jobs), key=lambda loss: loss.high)
    missing = {
        "setting rules.impact.routing": rules.impact.routing == "unknown",
        "a job source": any(placed.assumed for placed in jobs),
        "the job's comm_share": any(not x.assumed and x.job.comm_share is None for x in jobs),
    }
    narrows = " or ".join(what for what, is_missing in missing.items() if is_missing)
    yield (
        f"{_job_names(jobs)} would lose {range_text(worst.to_json(), 100, '%')}, against a limit of"
        f" {limit * 100:g}%; a gap between jobs would avoid that"
        + (f", and {narrows} would narrow the estimate" if narrows else "")
    )


def _only_faulty_left(situation: Situation, gbps: Floats, links: list[int]) -> list[int]:
    """Return the flapping or lossy links that would be some adapter's only way to the rest."""
    paths, wiring = situation.traffic.paths, situation.wiring
    others = set(situation.in_use(_sharing_the_load(paths, links).tolist()))
    # Jobs that already lose packets on these links would be no worse off.
    lossy = set() if situation.lossy.issuperset(links) else situation.lossy
    if not (faulty := sorted(others & (situation.flapping | lossy))):
        return []
    steady = (gbps > 0) & ~_both_ends(wiring, faulty)
    trunks = [link for link in links if paths.is_trunk[link]]
    return faulty if paths.without(_cut_off, steady, _both_ends(wiring, trunks)).size else []


def _unknown_links(situation: Situation, links: Collection[int]) -> Iterator[str]:
    paths, wiring = situation.traffic.paths, situation.wiring
    if uncabled := [link for link in links if wiring.peer[link] == NO_PEER]:
        yield f"the far end of {_link_names(wiring, uncabled)} is unknown"
    others = _sharing_the_load(paths, situation.in_use(links))
    others = others[situation.gbps[others] > 0]
    if situation.up is not None:
        asked = np.concatenate([np.fromiter(links, np.intp), others])
        if blind := unread(wiring, situation.up, situation.unseen, asked).tolist():
            yield f"the state of {_link_names(wiring, blind)} is not being read"
    windows = maintenance_names(situation.silences, situation.now)
    if worked_on := in_maintenance(wiring, windows, others):
        yield f"its load would go to links in maintenance: {_link_names(wiring, worked_on)}"


def _unknown_jobs(situation: Situation, links: list[int], cut_off: Indices) -> Iterator[str]:
    traffic, wiring = situation.traffic, situation.wiring
    if not links:
        return
    if situation.jobs_stale:
        yield "the scheduler does not answer, so a job may have started since"
    if not situation.has_job_source and any(map(wiring.reaches_host, links)):
        yield "there is no job source to say that its host is idle"
    if lost := _unplaced(situation, links, cut_off):
        absent = list_some(sorted({host for placed in lost for host in placed.unmatched}))
        yield f"it may carry {_job_names(lost)}: no known port belongs to {absent}"
    front = [x for link in links if wiring.tier(link) is Tier.FRONT_END for x in wiring.ends(link)]
    users = [x for port in front for x in traffic.on_host.get(wiring.node_of.item(port), ())]
    if users := [x for x in dict.fromkeys(users) if x.ended > situation.now]:
        yield f"{_job_names(users)} may need its host's front-end link, as for storage"


def _unplaced(situation: Situation, links: list[int], cut_off: Indices) -> list[PlacedJob]:
    """Return the running jobs that could be using these links from hosts that match no port."""
    paths, wiring = situation.traffic.paths, situation.wiring
    running = [placed for placed in situation.traffic.jobs if placed.ended > situation.now]
    unplaced = [placed for placed in running if placed.unmatched and len(placed.job.nodes) > 1]
    if not unplaced or not any(placed.hosts.size for placed in running):
        return unplaced  # The scheduler may have other names for every host.
    if any(wiring.nodes[node].nameless for node in wiring.node_of[cut_off]):
        return unplaced
    if not paths.is_trunk[links].any():
        return []
    # A job with no host here is on another fabric, unless there are adapters that could be its.
    has_nameless = any(node.nameless for node in wiring.nodes)
    return [placed for placed in unplaced if has_nameless or placed.hosts.size]


def _sharing_the_load(paths: Paths, links: Collection[int]) -> Indices:
    """Return the other links that would take the traffic of those that are between switches."""
    cuts = {trunk.near for link in links if (trunk := paths.trunk(link))}
    ports = np.concatenate([np.zeros(0, np.intp), *(cut.ports for cut in cuts)])
    return np.setdiff1d(paths.wiring.link_of[ports], list(links))


def _both_ends(wiring: Wiring, links: list[int]) -> Bools:
    ports = np.zeros(len(wiring), np.bool_)
    ports[links] = ports[wiring.far[links]] = True
    return ports


def _link_names(wiring: Wiring, links: list[int]) -> str:
    return list_some([wiring.link_name(link) for link in links], 3)


def _cut_off(paths: Paths, up: Bools, removed: Bools) -> Indices:
    """Return the adapters that lose their link, or their path to most of the fabric."""
    usable = up[paths.adapters]
    adapters, (trunks, near, far) = paths.adapters[usable], paths.edges
    kept, was_up, is_removed = ~removed[adapters], up[trunks], removed[trunks]
    after, cut = paths.graph.components(was_up & ~is_removed), which(was_up & is_removed)
    if (after[near[cut]] == after[far[cut]]).all():  # The fabric is not partitioned.
        return adapters[~kept]
    leaves = paths.leaf_of[usable]
    before, after = paths.graph.components(was_up)[leaves], after[leaves]
    size = np.bincount(after[kept], minlength=len(paths.wiring.nodes))[after]
    order = np.lexsort((after, size))
    largest_component = np.zeros(len(paths.wiring.nodes), np.intp)
    largest_component[before[order]] = after[order]  # The last, and so the largest, stays.
    lost: Bools = ~kept | (after != largest_component[before])
    return adapters[lost]
