"""The engine's inputs, and the immutable snapshot that it returns from each step."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fabwatch.model.actions import NEVER_TRIPPED, Action, Breaker
from fabwatch.model.addresses import AddressBook
from fabwatch.model.controls import Command, Silence, WindowReport
from fabwatch.model.event_log import LogEntry
from fabwatch.model.incident import Impact, Incident
from fabwatch.model.job import Job, JobThroughput
from fabwatch.model.routes import Routes
from fabwatch.model.run import Bounce, Run
from fabwatch.model.source_health import SourceHealth
from fabwatch.model.subnet import Subnet
from fabwatch.model.topology import Details, HostsTable, Port, Topology
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Bools, Doubles, Floats, Indices

if TYPE_CHECKING:  # The command line imports this module without pydantic.
    from fabwatch.model.rules.by_link import LinkRules


class Outlier(NamedTuple):
    port: int
    distance: float  # From its peers, in standard deviations, over all measures at once.
    peers: int
    measures: Mapping[str, float]  # The measures that stand out, in standard deviations.


@dataclass(frozen=True, slots=True)
class Inputs:
    """The engine's inputs other than batches. Pass the same objects until they change."""

    plan: Topology | None = None
    jobs: tuple[Job, ...] | None = None  # None: there is no job source.
    sources: tuple[SourceHealth, ...] = ()
    outliers: tuple[Outlier, ...] = ()
    jobs_stale: bool = False  # A scheduler does not answer, so its last job list is used.
    jobs_age: float = 0.0  # Seconds since the schedulers were asked. A job may have ended since.
    unschedulable: frozenset[str] = frozenset()
    paces: tuple[JobThroughput, ...] = ()  # New since the last step.
    routes: Routes | None = None  # From a file. Routes in a batch take precedence.
    storage_error: str | None = None  # Why the daemon cannot write its state.
    failures: Mapping[str, str] = field(default_factory=dict)  # The daemon's parts that raise.
    silences: tuple[Silence, ...] = ()
    commands: tuple[Command, ...] = ()  # New since the last step.
    hosts: HostsTable | None = None
    scheduler: str | None = None  # The type of the first one, for the command that drains a host.
    actions: tuple[Action, ...] = ()  # Those that wait, are in effect or are recent, oldest first.
    breaker: Breaker = NEVER_TRIPPED
    unhealthy: tuple[Port, ...] | str = ()  # The ports that UFM lists so, or why they are unknown.


class Tally(NamedTuple):
    """Running totals. The hours are GPU-hours."""

    observed_hours: float = 0.0  # By jobs' measured pace, while an incident was slowing them.
    planned_hours: float = 0.0  # Of idle hosts with a link in a maintenance window.
    seen_seconds: float = 0.0  # Time, weighted by the share of links that could be read.


@dataclass(frozen=True, eq=False)
class Snapshot:
    time: float
    wiring: Wiring
    rules: "LinkRules"
    addresses: AddressBook
    details: Mapping[int, Details]  # By port.
    totals: Mapping[str, Doubles]  # Sums of increments, so they never fall. NaN is unknown.
    gauges: Mapping[str, Floats]
    load: Floats  # The share of its line rate that a port sends, smoothed.
    stall: Floats | None  # The share of time that it cannot send, if the tick is as assumed.
    # Each port's baselines. They change slowly, so these two are the engine's arrays, not copies.
    log_ber_baseline: Doubles | None
    rx_dbm_baseline: Floats | None
    disturbed_at: Doubles  # When each port's link was last down. It is the engine's array too.
    profiles: Mapping[str, Floats]  # Slow averages for the watch list. Higher is worse in each.
    incidents: tuple[Incident, ...]  # Unresolved, the most urgent first.
    resolved: tuple[Incident, ...]  # Incidents that can still reopen, the latest first.
    working_gbps: Floats  # What each port can carry now.
    down_links: tuple[int, ...]  # Links that should be up. Some may have no incident yet.
    unseen_host_ports: Indices
    unseen_ports: Indices  # A fault on their links would go unnoticed.
    silent_ports: Indices  # No longer read, though their last gauges are held for a while.
    schedule: tuple[Job, ...] | None  # As the schedulers list them. None: there is no job source.
    jobs: tuple[Run, ...]  # Running and recently ended jobs.
    finished_jobs: tuple[Run, ...]  # Jobs that ended earlier, the latest last.
    impact: Impact  # The whole cluster's.
    tally: Tally
    bounces: tuple[Bounce, ...]  # The link downs that got a verdict in this step.
    window_reports: tuple[WindowReport, ...]  # Of maintenance that ended in this step.
    silences: tuple[Silence, ...]
    sources: tuple[SourceHealth, ...]
    inactive_links: tuple[int, ...] = ()  # The `down_links` that are in Init or Armed.
    failed_parts: tuple[str, ...] = ()  # The parts of the engine that raised when last run.
    jobs_stale: bool = False
    subnets: tuple[Subnet, ...] = ()
    totals_behind: Mapping[str, Bools] = field(default_factory=dict)  # Set back by a crash.
    # By counter, the ports whose latest gain waits for the next reading to confirm it.
    totals_in_doubt: Mapping[str, Indices] = field(default_factory=dict)
    # By group of values, the ports whose readings have stopped coming, or whose counters are full.
    lapsed: Mapping[tuple[str, ...], Indices] = field(default_factory=dict)
    bad_readings: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # By source.
    log_entries: tuple[LogEntry, ...] = ()  # What happened in this step, in order.
    actions: tuple[Action, ...] = ()  # As in the inputs.
    breaker: Breaker = NEVER_TRIPPED
    isolated: tuple[int, ...] = ()  # Both ends of the links that fabwatch has isolated.
    unhealthy: tuple[Port, ...] | str = ()  # As in Inputs. Anyone may have isolated these.
    ignored: Indices = field(default_factory=lambda: np.zeros(0, np.intp))  # Ports, by an override.
    drained: frozenset[str] = frozenset()  # Hosts that can have no job but those listed.
    money_offset: float = 0.0  # Keeps the total of money level when the price changes.

    @property
    def current_actions(self) -> list[Action]:
        """The actions that wait or are in effect, oldest first."""
        return [x for x in self.actions if x.is_waiting or x.in_effect]

    def running_totals(self) -> dict[str, Any]:
        """Return the row of totals that is stored for reports."""
        cost = self.impact.cost
        return {
            "time": self.time,
            "gpu_hours_lost": asdict(cost.gpu_hours_lost),
            "gpu_hours_lost_to": {waste: x.expected for waste, x in cost.hours_by_waste.items()},
            "gpu_hours_stranded": self.impact.gpu_hours_stranded,
            "scheduled": self.schedule is not None,
            "paced": any(run.observed for run in self.jobs),
            **self.tally._asdict(),
        }

    @property
    def unseen_links(self) -> list[int]:
        return sorted(set(self.wiring.link_of[self.unseen_ports].tolist()))

    @property
    def ignored_links(self) -> list[int]:
        return sorted(set(self.wiring.link_of[self.ignored].tolist()))

    @property
    def unmatched_hosts(self) -> list[str]:
        """The hosts of running jobs that have no known port."""
        return sorted({host for run in self.jobs if run.running for host in run.unmatched})

    @property
    def nameless_adapters(self) -> list[str]:
        return [node.name for node in self.wiring.nodes if node.nameless]


@dataclass(frozen=True, slots=True)
class ReceiverHealth:
    name: str
    sent: int
    failures: int
    dropped: int
    queued: int
    error: str | None  # Of the last attempt.


@dataclass(frozen=True, slots=True)
class DaemonHealth:
    version: str
    fabric: str
    interval: float
    step_seconds: float
    receivers: tuple[ReceiverHealth, ...] = ()
    storage_error: str | None = None
    history_bytes: int = 0
