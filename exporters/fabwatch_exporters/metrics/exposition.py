"""Renders `/metrics`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, product
from typing import Any, Literal, NamedTuple

import numpy as np
from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from fabwatch.model.actions import ActionState, ActionVerb
from fabwatch.model.cost import Waste
from fabwatch.model.estimate import NOTHING, Range
from fabwatch.model.finding import Severity
from fabwatch.model.incident import Incident
from fabwatch.model.kinds import Kind
from fabwatch.model.place import PLACE_LABELS, place_labels
from fabwatch.model.run import Run
from fabwatch.model.settings import Settings
from fabwatch.model.snapshot import DaemonHealth, Snapshot
from fabwatch.model.subnet import ManagerState, Subnet
from fabwatch.model.wiring import Wiring
from fabwatch.model.wording import part_text
from fabwatch.util.arrays import Bools
from fabwatch.util.units import HOUR
from fabwatch_exporters.metrics.compression import Compressor, Section
from fabwatch_exporters.metrics.groups import GroupRenderer
from fabwatch_exporters.metrics.ports import PortRenderer
from fabwatch_exporters.metrics.text import Chunks, family, info, labels, texts

MAX_AUTO_PORTS = 10_000  # About 250,000 series, which a small Prometheus can take.

_INCIDENT_MEASURES: Mapping[str, tuple[str, Callable[[Incident], float]]] = {
    "opened_timestamp_seconds": ("When the incident opened.", lambda each: each.opened_at),
    "gpus_affected": ("GPUs that the incident slows.", lambda each: each.impact.gpus_affected),
    "gpus_at_risk": (
        "GPUs whose jobs use the incident's links.",
        lambda each: each.impact.gpus_at_risk,
    ),
    "utilization_loss_ratio": (
        "Estimated share of the affected GPUs' throughput lost.",
        lambda each: each.impact.utilization_loss.expected,
    ),
    "silenced": ("Whether a silence covers the incident.", lambda each: bool(each.silenced_until)),
    "acknowledged": ("Whether the incident is acknowledged.", lambda each: bool(each.acknowledged)),
    "gpus_lost": (
        "Estimated throughput that the incident is costing, in GPUs.",
        lambda each: each.impact.gpus_lost.expected,
    ),
    "gpu_lost_seconds_total": (
        "Estimated GPU time that the incident has cost.",
        lambda each: sum(x.expected for x in each.impact.cost.hours_by_waste.values()) * HOUR,
    ),
}

_Samples = Iterable[tuple[Sequence[str], float | None]]


class MetricsSettings(Settings):
    ports: Literal["auto", "all", "incidents", "none"] = "auto"  # Which ports get their own series.


class Exposition:
    def __init__(self, settings: MetricsSettings) -> None:
        self._settings = settings
        self._groups, self._ports = GroupRenderer(), PortRenderer()
        self._compressor = Compressor()

    def render(self, snapshot: Snapshot, daemon: DaemonHealth, zipped: bool = False) -> bytes:
        selected = self._selected_ports(snapshot)
        sections = self._sections(snapshot, daemon, selected)
        if zipped:  # On few series, threads would cost more than they save.
            return self._compressor.gzipped(sections, int(selected.sum()) > MAX_AUTO_PORTS)
        return b"".join(chain.from_iterable(each.chunks for each in sections))

    def _sections(
        self, snapshot: Snapshot, daemon: DaemonHealth, selected: Bools
    ) -> Iterator[Section]:
        yield Section(iter([generate_latest(_Families(snapshot, daemon))]))
        yield Section(_each_incident(snapshot.incidents, snapshot.wiring))
        yield Section(self._groups.render(snapshot))
        yield from self._ports.render(snapshot, selected)

    def _selected_ports(self, snapshot: Snapshot) -> Bools:
        choice, wiring = self._settings.ports, snapshot.wiring
        if choice == "all" or (choice == "auto" and wiring.current.sum() <= MAX_AUTO_PORTS):
            return wiring.current
        selected = np.zeros(len(wiring), np.bool_)
        if choice != "none":
            # The most urgent come first, and a failed rack has thousands of ports.
            ports = [port for each in snapshot.incidents for port in each.lead.ports]
            selected[ports[:MAX_AUTO_PORTS] if choice == "auto" else ports] = True
        return selected


class _Families(NamedTuple):
    """The metrics with few series, as a collector for prometheus-client."""

    snapshot: Snapshot
    daemon: DaemonHealth

    def collect(self) -> Iterator[Metric]:
        yield from ProcessCollector(registry=None).collect()
        yield from _fabric(self.snapshot)
        yield from _impact(self.snapshot)
        yield from _actions(self.snapshot)
        yield from _workloads(self.snapshot)
        yield from _sources(self.snapshot)
        yield from _daemon(self.snapshot, self.daemon)


def _family(name: str, text: str, labels: Sequence[str], samples: _Samples) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"fabwatch_{name}", text, labels=labels)
    for values, number in samples:
        if number is not None:
            family.add_metric([each.encode(errors="replace").decode() for each in values], number)
    return family


def _single(name: str, text: str, number: float | None) -> Metric:
    return _family(name, text, (), [((), number)])


def _by(label: str, name: str, text: str, samples: Mapping[Any, float | None]) -> Metric:
    """Build a metric that has one label."""
    return _family(name, text, (label,), (((key,), value) for key, value in samples.items()))


def _fabric(snapshot: Snapshot) -> Iterator[Metric]:
    wiring, inactive = snapshot.wiring, len(snapshot.inactive_links)
    yield _single("ports", "Number of known ports.", int(wiring.current.sum()))
    text = "Number of known links, including those with one known end."
    yield _single("links", text, len(wiring.links))
    yield _single("links_inactive", "Links that are trained, but in Init or Armed.", inactive)
    yield from _subnets({each.source: each for each in snapshot.subnets if each.source})
    counts = Counter((each.kind, each.severity) for each in snapshot.incidents)
    samples = ((each, counts[each]) for each in product(Kind, Severity))
    yield _family("incidents", "Unresolved incidents.", ("kind", "severity"), samples)


def _subnets(subnets: Mapping[str, Subnet]) -> Iterator[Metric]:
    counts = (
        ((source, state), len(subnet.in_state(state)))
        for source, subnet in subnets.items()
        for state in (ManagerState if subnet.managers is not None else ())
    )
    text = "Subnet managers that answer. Absent while they cannot be queried."
    yield _family("subnet_managers", text, ("source", "state"), counts)
    managers = (
        ((source, f"{x.guid:#018x}", str(x.lid), x.node or "", x.state), 1)
        for source, subnet in subnets.items()
        for x in subnet.managers or ()
    )
    names = "source", "guid", "lid", "node", "state"
    yield _family("subnet_manager_info", "A subnet manager that answers.", names, managers)
    handovers = {source: subnet.handovers for source, subnet in subnets.items()}
    text = "Times that the master subnet manager changed."
    yield _by("source", "subnet_manager_handovers_total", text, handovers)


def _impact(snapshot: Snapshot) -> Iterator[Metric]:
    whole, hours = snapshot.impact, snapshot.impact.cost.hours_by_waste
    now, so_far = whole.gpus_lost, whole.gpu_hours_lost * HOUR
    yield _single("gpus_lost", "Estimated throughput being lost, in GPUs.", now.expected)
    text = "Low and high bounds of the throughput being lost, in GPUs."
    yield _by("bound", "gpus_lost_bound", text, _bounds(now))
    yield _single("gpu_lost_seconds_total", "Estimated GPU time lost.", so_far.expected)
    text = "Low and high bounds of the GPU time lost."
    yield _by("bound", "gpu_lost_bound_seconds_total", text, _bounds(so_far))
    by_cause = {waste: hours.get(waste, NOTHING).expected * HOUR for waste in Waste}
    text = "Estimated GPU time lost, by cause."
    yield _by("cause", "gpu_lost_by_cause_seconds_total", text, by_cause)
    yield _single("gpus_at_risk", "GPUs whose jobs use a faulty link.", whole.gpus_at_risk)
    text = "Idle GPUs that cannot run a job because of a fault."
    yield _single("gpus_stranded", text, whole.gpus_stranded)
    text = "GPU time spent idle because of a fault."
    yield _single("gpu_stranded_seconds_total", text, whole.gpu_hours_stranded * HOUR)
    if price := whole.cost.price:
        lost = whole.gpu_hours_lost.expected * price.per_gpu_hour + snapshot.money_offset
        text = "Estimated cost of the GPU time lost."
        yield _by("currency", "money_lost_total", text, {price.currency: lost})


def _actions(snapshot: Snapshot) -> Iterator[Metric]:
    held = Counter(x.verb for x in snapshot.actions if x.in_effect)
    states = Counter(x.state for x in snapshot.actions)
    yield _single("links_isolated", "Links that fabwatch has isolated.", held[ActionVerb.ISOLATE])
    yield _single("hosts_drained", "Hosts that fabwatch has drained.", held[ActionVerb.DRAIN])
    waiting = {state: states[state] for state in (ActionState.PROPOSED, ActionState.BLOCKED)}
    text = "Proposals that wait for a person (`proposed`) or for a guard (`blocked`)."
    yield _by("state", "actions_waiting", text, waiting)
    text = "Actions that have begun, and have not been read back."
    yield _single("actions_pending", text, states[ActionState.PENDING])
    text = "Whether automatic actions have stopped until a person resets the breaker."
    yield _single("breaker_tripped", text, snapshot.breaker.reason is not None)


def _workloads(snapshot: Snapshot) -> Iterator[Metric]:
    runs = {run.job.name: run for run in snapshot.jobs if run.running}
    measures: Mapping[str, tuple[str, Callable[[Run], float | None]]] = {
        "gpus": ("Number of GPUs of a running job.", lambda run: run.job.gpus),
        "utilization_loss_ratio": (
            "Estimated share of a job's throughput being lost.",
            lambda run: run.utilization_loss.expected or (0 if run.priced else None),
        ),
        "observed_loss_ratio": (
            "Measured share of a job's throughput being lost, to any cause.",
            lambda run: run.observed.loss if run.observed else None,
        ),
        "gpu_lost_seconds_total": (
            "Estimated GPU time that a job has lost.",
            lambda run: run.cost.gpu_hours_lost.expected * HOUR,
        ),
    }
    for name, (text, read) in measures.items():
        samples = {job: read(run) for job, run in runs.items()}
        yield _by("workload", f"workload_{name}", text, samples)
    hosts, adapters = snapshot.unmatched_hosts, snapshot.nameless_adapters
    yield _single("unmatched_hosts", "Jobs' hosts with no known port.", len(hosts))
    yield _single("nameless_adapters", "Adapters whose host is unknown.", len(adapters))


def _bounds(estimate: Range) -> dict[str, float]:
    return {"low": estimate.low, "high": estimate.high}


def _sources(snapshot: Snapshot) -> Iterator[Metric]:
    for name, field, text in (
        ("up", "up", "Whether the last sweep of a source succeeded."),
        ("targets", "targets", "Exporters, switches, agents or devices that a source reads."),
        ("targets_failing", "failing", "Targets of a source that do not answer."),
        ("last_success_timestamp_seconds", "last_success", "When a source was last read."),
        ("sweep_duration_seconds", "duration", "Duration of a source's last successful sweep."),
        ("sweeps_total", "sweeps", "Sweeps that finished, including those that failed."),
        ("failures_total", "failures", "Sweeps that failed."),
        ("skipped_sweeps_total", "skipped", "Sweeps skipped because the last was still running."),
    ):
        samples = {source.name: getattr(source, field) for source in snapshot.sources}
        yield _by("source", f"source_{name}", text, samples)
    counts = (((x.name, why), n) for x in snapshot.sources for why, n in x.bad_readings.items())
    text = "Readings of a port that could not be true, and were left out."
    yield _family("source_bad_readings_total", text, ("source", "reason"), counts)


def _daemon(snapshot: Snapshot, daemon: DaemonHealth) -> Iterator[Metric]:
    text, identity = "This daemon's version and fabric.", (daemon.version, daemon.fabric)
    yield _family("build_info", text, ("version", "fabric"), [(identity, 1)])
    yield _single("step_timestamp_seconds", "When the engine last ran.", snapshot.time)
    text = "How long the engine's last step took."
    yield _single("step_duration_seconds", text, daemon.step_seconds)
    yield _single("interval_seconds", "How often the engine should run.", daemon.interval)
    yield _single("state_ok", "Whether state is being written to disk.", not daemon.storage_error)
    yield _single("history_bytes", "Disk space that per-port history takes.", daemon.history_bytes)
    text = "Time monitored, weighted by the share of links being read."
    yield _single("seen_seconds_total", text, snapshot.tally.seen_seconds)
    for name, field, text in (
        ("sent_total", "sent", "Events that a receiver accepted."),
        ("failures_total", "failures", "Attempts to send that failed."),
        (
            "dropped_total",
            "dropped",
            "Events dropped because they were rejected or the queue was full.",
        ),
        ("queued", "queued", "Events waiting to be sent."),
    ):
        samples = {each.name: getattr(each, field) for each in daemon.receivers}
        yield _by("receiver", f"notifications_{name}", text, samples)


def _each_incident(incidents: Sequence[Incident], wiring: Wiring) -> Chunks:
    """Render the series of each unresolved incident. There may be thousands."""
    key, places = texts([x.key for x in incidents]), [_place(x, wiring) for x in incidents]
    about = labels(
        key=key,
        kind=texts([each.kind for each in incidents]),
        severity=texts([each.severity for each in incidents]),
        **{name: texts([each.get(name, "") for each in places]) for name in PLACE_LABELS},
    )
    text = "An unresolved incident, and the link, node, rack or source that it is about."
    yield from info("incident", text, about)
    # This is a separate series, since the advice can change while the incident stays the same.
    actions = labels(key=key, action=texts([each.lead.action for each in incidents]))
    yield from info("incident_action", "The recommended action for an incident.", actions)
    rows = labels(key=key)
    for name, (text, read) in _INCIDENT_MEASURES.items():
        values = np.fromiter(map(read, incidents), np.float64, len(incidents))
        yield from family(f"incident_{name}", text, rows, values)


def _place(incident: Incident, wiring: Wiring) -> dict[str, str]:
    place = place_labels(incident, wiring)
    # Dashboards show `node`, so it also names what is no node, such as "the room".
    return place if "source" in place else {"node": part_text(*incident.lead.subject)} | place
