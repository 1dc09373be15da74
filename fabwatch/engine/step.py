"""The state of the fabric in one step, and the base class of the detectors that read it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fabwatch.engine.common.failures import Failure
from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.common.signals import Signal
from fabwatch.engine.impact.traffic.placement import Placement
from fabwatch.engine.ingest.link_downs.log import LinkDownLog
from fabwatch.engine.ingest.logs.recent import RecentLines
from fabwatch.engine.ingest.optical_levels import OpticalLevels
from fabwatch.engine.ingest.port_index import Selection
from fabwatch.engine.ingest.readings import ErrorSample, Readings
from fabwatch.model.addresses import AddressBook
from fabwatch.model.batch import Batch
from fabwatch.model.finding import Finding, Subject
from fabwatch.model.rules.by_link import LinkRules
from fabwatch.model.snapshot import Inputs
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Bools, Indices, is_in, which
from fabwatch.util.units import MINUTE

_MAX_JOBS_WAIT = MINUTE  # After this the last job list is used, so that a crash is still reported.


@dataclass(frozen=True, eq=False)
class Step:
    now: float
    interval: float
    wiring: Wiring
    addresses: AddressBook
    readings: Readings
    down_log: LinkDownLog
    lines: RecentLines
    placement: Placement
    light: OpticalLevels
    inputs: Inputs
    recabled: Indices  # Ports that have a new peer.
    # Ports whose fault history is reset: they were recabled or repaired, or have a new module.
    renewed: Indices
    # Ports whose baselines are reset: the same, except that a repair counts only once it has held.
    relearnt: Indices
    batches: Sequence[tuple[Batch, Selection]]
    failures: Mapping[str, Failure]  # The parts of the engine that raised when last run, by name.
    findings: list[Finding] = field(default_factory=list)  # From the detectors that ran earlier.
    # Pause frames, marks and CNPs, by counter, once the `signals` detector has run.
    signals: dict[str, Signal] = field(default_factory=dict)

    @cached_property
    def rules(self) -> LinkRules:
        """Read from here the keys that an override may set."""
        return self.readings.rules

    def subject(self, port: int) -> Subject:
        return Subject("link", self.wiring.link_of.item(port))

    @cached_property
    def is_final(self) -> bool:
        """Whether this step's samples are the last, so that each must be judged on its own."""
        return any(batch.source.final and batch.ports for batch, _ in self.batches)

    @property
    def is_early(self) -> bool:
        """Whether only the state of a few links is new, because a suspect link has changed."""
        is_quick = bool(self.batches) and all(batch.is_quick for batch, _ in self.batches)
        return is_quick and not (self.renewed.size or self.relearnt.size)

    def steady(self, sample: ErrorSample, ports: Indices | None = None) -> Bools:
        """Return which ports were up throughout a sample. Link training causes errors.

        If `ports` are given, the sample has only those.
        """
        not_down, disturbed_at = self.readings.not_down, self.down_log.disturbed_at
        steady: Bools = (sample.errors >= 0) & (not_down if ports is None else not_down[ports])
        rows = self.ever_down if ports is None else which(disturbed_at[ports] > -np.inf)
        if rows.size:
            began = sample.at[rows] - sample.span[rows] + self.interval / 2
            steady[rows[disturbed_at[rows if ports is None else ports[rows]] > began]] = False
        return steady

    @cached_property
    def unwatched(self) -> Indices:
        """The ports that are not being read, or whose count of downs has stuck."""
        return self.readings.unwatched(self.now)

    @cached_property
    def unseen_ports(self) -> Indices:
        """The ports of working links that could go down without either end showing it."""
        wiring, readings = self.wiring, self.readings
        if not (ports := self.unwatched).size:
            return ports
        ports = ports[is_in(wiring.far[ports], ports) & wiring.current[ports]]
        # PCIe may have no counter.
        counted = ~wiring.inside_host[ports] | (readings.heard[ports] > -np.inf)
        return ports[counted & ((readings.working_gbps[ports] > 0) | readings.ignored[ports])]

    @cached_property
    def unseen_host_ports(self) -> Indices:
        ports = self.unseen_ports
        on_hosts: Indices = ports[self.wiring.on_host[ports] & ~self.wiring.inside_host[ports]]
        return on_hosts

    @cached_property
    def ever_down(self) -> Indices:
        """The ports whose links have gone down or trained."""
        return which(self.down_log.disturbed_at > -np.inf)

    def awaits_jobs(self, since: float) -> bool:
        """Whether the job list is older than `since`, and a newer one is expected soon."""
        age = self.inputs.jobs_age
        return not self.inputs.jobs_stale and self.now - since < age <= _MAX_JOBS_WAIT


class Detector(Part, ABC):
    """Looks for one kind of fault. `Part` says how to keep state across restarts."""

    @abstractmethod
    def update(self, step: Step) -> Iterable[Finding]:
        """Return the faults that show in this step."""
