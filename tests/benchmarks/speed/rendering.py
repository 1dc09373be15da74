"""The text of /metrics for 100,000 ports, beside prometheus-client's own."""

import gzip
import math
import statistics
from functools import partial

import numpy as np
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from fabwatch.engine.engine import Engine
from fabwatch.model.snapshot import DaemonHealth
from fabwatch_exporters.metrics.exposition import Exposition, MetricsSettings
from tests.benchmarks.speed.cluster import INTERVAL, Cluster
from tests.benchmarks.speed.measuring import faster, seconds
from tests.support.rig import START, rules


class _Families:
    """The same ports and numbers, made ready beforehand: only the rendering is timed."""

    def __init__(self, snapshot):
        self._families = []
        kinds = (CounterMetricFamily, snapshot.totals), (GaugeMetricFamily, snapshot.gauges)
        for kind, columns in kinds:
            for name, values in columns.items():
                family = kind(f"fabwatch_port_{name}", "Help.", labels=("node", "port"))
                for port, value in zip(snapshot.wiring.ports, values.tolist(), strict=True):
                    if not math.isnan(value):
                        family.add_metric(port[:2], value)
                self._families.append(family)

    def collect(self):
        return self._families


def measure(folder):
    cluster, engine = Cluster(100_000, START), Engine(rules(), INTERVAL)
    health = DaemonHealth("1", "bench", INTERVAL, 0)
    exposition, times = Exposition(MetricsSettings(ports="all")), []
    for now in START + INTERVAL * np.arange(1.0, 15):  # Each scrape follows a step.
        snapshot, _ = engine.step(now, [cluster.sample(now)], cluster.inputs)
        times.append(seconds(partial(exposition.render, snapshot, health, zipped=True)))
    registry = CollectorRegistry()
    registry.register(_Families(snapshot))
    theirs = seconds(lambda: gzip.compress(generate_latest(registry), compresslevel=1))
    ours = statistics.median(times[3:])
    work = f"Render and zip {len(snapshot.wiring):,} ports, beside prometheus-client"
    yield faster(work, theirs / ours, 60, f"{ours:.2f} s, {theirs:.1f} s")
