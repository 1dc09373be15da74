"""The text of `/metrics`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal

import numpy as np
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from fabwatch.model.arrays import Bools
from fabwatch.model.estimate import NOTHING, Range
from fabwatch.model.finding import Kind, Severity
from fabwatch.model.incident import Incident
from fabwatch.model.settings import Settings
from fabwatch.model.snapshot import DaemonHealth, Snapshot
from fabwatch.model.units import HOUR
from fabwatch_exporters.port_metrics import PortRenderer

ALL_PORTS_UP_TO = 10_000  # About 200,000 series, which any Prometheus can take.

_Samples = Iterable[tuple[Sequence[str], float | None]]


class MetricsSettings(Settings):
    ports: Literal["auto", "all", "incidents", "none"] = "auto"


class Exposition:
    def __init__(self, settings: MetricsSettings) -> None:
        self._settings = settings
        self._ports = PortRenderer()

    def render(self, snapshot: Snapshot, daemon: DaemonHealth) -> bytes:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Families(lambda: _families(snapshot, daemon)))
        per_port = self._ports.render(snapshot, self._shown(snapshot))
        return b"".join([generate_latest(registry), *per_port])

    def _shown(self, snapshot: Snapshot) -> Bools:
        choice, size = self._settings.ports, len(snapshot.wiring)
        if choice == "auto":
            choice = "all" if size <= ALL_PORTS_UP_TO else "incidents"
        shown = np.full(size, choice == "all")
        if choice == "incidents":
            shown[[port for each in snapshot.incidents for port in each.lead.ports]] = True
        return shown


class _Families:
    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        self._collect = collect

    def collect(self) -> Iterable[Metric]:
        return self._collect()


def _families(snapshot: Snapshot, daemon: DaemonHealth) -> Iterator[Metric]:
    yield from _fabric(snapshot)
    yield from _incidents(snapshot.incidents)
    yield from _impact(snapshot)
    yield from _sources(snapshot)
    yield from _daemon(snapshot, daemon)


def _family(name: str, text: str, labels: Sequence[str], samples: _Samples) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"fabwatch_{name}", text, labels=labels)
    for values, number in samples:
        if number is not None:
            family.add_metric([each.encode(errors="replace").decode() for each in values], number)
    return family


def _single(name: str, text: str, number: float | None) -> Metric:
    return _family(name, text, (), [((), number)])


def _fabric(snapshot: Snapshot) -> Iterator[Metric]:
    wiring = snapshot.wiring
    yield _single("ports", "Ports that are known.", int(wiring.current.sum()))
    yield _single("links", "Links that are known, one-ended ones included.", len(wiring.links))


def _incidents(incidents: Sequence[Incident]) -> Iterator[Metric]:
    counts = Counter((each.kind, each.severity) for each in incidents)
    every = [(kind, severity) for kind in Kind for severity in Severity]
    yield _family(
        "incidents", "Unresolved incidents.", ("kind", "severity"), ((x, counts[x]) for x in every)
    )
    yield _family(
        "incident_info",
        "An unresolved incident, and the link, node or source that it is about.",
        ("key", "kind", "severity", "node", "port", "peer_node", "peer_port", "source"),
        (((each.key, each.kind, each.severity, *_subject(each)), 1) for each in incidents),
    )
    measures: Mapping[str, tuple[str, Callable[[Incident], float]]] = {
        "opened_timestamp_seconds": ("When it opened.", lambda each: each.opened_at),
        "gpus_affected": ("GPUs that it slows.", lambda each: each.impact.gpus_affected),
        "gpus_at_risk": ("GPUs whose jobs use its links.", lambda each: each.impact.gpus_at_risk),
        "utilization_loss_ratio": (
            "Expected share of the affected GPUs' throughput lost.",
            lambda each: each.impact.utilization_loss.expected,
        ),
        "gpu_lost_seconds_total": (
            "Expected GPU time that it has cost.",
            lambda each: each.impact.gpu_hours_lost.expected * HOUR,
        ),
    }
    for name, (text, read) in measures.items():
        yield _family(f"incident_{name}", text, ("key",), (((x.key,), read(x)) for x in incidents))


def _subject(incident: Incident) -> list[str]:
    kind, name = incident.lead.subject
    if kind == "source":
        return ["", "", "", "", str(name)]
    named = [x for port in incident.ports[:2] for x in port[:2]]
    if kind != "link":
        named = [str(name) if kind == "node" else f"{kind} {name}"]
    return [*map(str, named), *[""] * (5 - len(named))]


def _impact(snapshot: Snapshot) -> Iterator[Metric]:
    now = sum((each.impact.gpus_lost for each in snapshot.incidents), NOTHING)
    so_far = snapshot.gpu_hours_lost * HOUR
    yield _single("gpus_lost", "GPUs' worth of throughput being lost, as expected.", now.expected)
    yield _family("gpus_lost_bound", "The range of that estimate.", ("bound",), _bounds(now))
    yield _single("gpu_lost_seconds_total", "GPU time lost, as expected.", so_far.expected)
    yield _family(
        "gpu_lost_bound_seconds_total", "The range of that estimate.", ("bound",), _bounds(so_far)
    )
    jobs = {job.name: job for job in snapshot.jobs if job.running}.values()
    labels = ("workload",)
    yield _family(
        "workload_gpus", "A running job's GPUs.", labels, (((x.name,), x.gpus) for x in jobs)
    )
    yield _family(
        "workload_utilization_loss_ratio",
        "Expected share of a job's throughput being lost.",
        labels,
        (((job.name,), job.utilization_loss.expected) for job in jobs),
    )
    yield _family(
        "workload_gpu_lost_seconds_total",
        "Expected GPU time that a job has lost.",
        labels,
        (((job.name,), job.gpu_hours_lost.expected * HOUR) for job in jobs),
    )


def _bounds(estimate: Range) -> _Samples:
    return [(("low",), estimate.low), (("high",), estimate.high)]


def _sources(snapshot: Snapshot) -> Iterator[Metric]:
    for name, field, text in (
        ("up", "up", "Whether the last sweep of a source succeeded."),
        ("last_success_timestamp_seconds", "last_success", "When a source was last read."),
        ("sweep_duration_seconds", "duration", "How long its last good sweep took."),
        ("sweeps_total", "sweeps", "Sweeps that ended, well or badly."),
        ("failures_total", "failures", "Sweeps that failed."),
        ("skipped_sweeps_total", "skipped", "Sweeps skipped because the last was still running."),
    ):
        samples = (((source.name,), getattr(source, field)) for source in snapshot.sources)
        yield _family(f"source_{name}", text, ("source",), samples)


def _daemon(snapshot: Snapshot, daemon: DaemonHealth) -> Iterator[Metric]:
    identity = [((daemon.version, daemon.fabric), 1.0)]
    yield _family(
        "build_info", "This daemon's version and fabric.", ("version", "fabric"), identity
    )
    yield _single("step_timestamp_seconds", "When the engine last ran.", snapshot.time)
    yield _single("step_duration_seconds", "How long that took.", daemon.step_seconds)
    for name, field, text in (
        ("sent_total", "sent", "Events that a receiver accepted."),
        ("failures_total", "failures", "Attempts to send that failed."),
        ("dropped_total", "dropped", "Events given up: refused for good, or the queue was full."),
        ("queued", "queued", "Events waiting to be sent."),
    ):
        samples = (((each.name,), getattr(each, field)) for each in daemon.receivers)
        yield _family(f"notifications_{name}", text, ("receiver",), samples)
