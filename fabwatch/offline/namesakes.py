"""Refuses a Prometheus server's series of different ports that have the same name."""

import re
from collections import defaultdict
from collections.abc import Iterable

from fabwatch.formats.prometheus.exposition import SeriesKey
from fabwatch.formats.prometheus.meanings import SeriesMapping, is_counter
from fabwatch.formats.prometheus.promql import RangeSeries
from fabwatch.model.topology import Port
from fabwatch.util.errors import InputError
from fabwatch.util.units import list_some, printable

_CLUSTER = re.compile(r"cluster|fabric", re.IGNORECASE)
_ADDRESSES = ("instance", "target", "guid", "uplink_guid")
_MIN_SAMPLES = 3  # With fewer at the same time, one exporter's cache could explain a difference.


def refuse_namesakes(placed: Iterable[tuple[Port, SeriesMapping, SeriesKey, RangeSeries]]) -> None:
    """Raise InputError if two series of one port's value are of different clusters.

    Replicas, two scrapes of one exporter, and labels that change over time are no such thing.
    """
    alike = defaultdict[object, list[RangeSeries]](list)
    for port, meaning, key, series in placed:
        # Each fabwatch daemon counts from its own start.
        must_agree = is_counter(meaning.value) and meaning.kind != "own"
        labels = tuple(x for x in key.labels if x[0] not in _ADDRESSES)
        others = alike[port[:2], key.name, labels]
        for other in (x for x in others if x.labels != series.labels):
            _compare(port, other, series, must_agree)
        others.append(series)


def _compare(port: Port, one: RangeSeries, other: RangeSeries, must_agree: bool) -> None:
    start, end = max(one.times[0], other.times[0]), min(one.times[-1], other.times[-1])
    if any(((x.times >= start) & (x.times <= end)).sum() < _MIN_SAMPLES for x in (one, other)):
        return
    differing = {name for name, _ in one.labels.items() ^ other.labels.items()}
    names = sorted(differing, key=lambda x: (not _CLUSTER.search(x), x in _ADDRESSES, x))
    is_apart = one.values.max() < other.values.min() or other.values.max() < one.values.min()
    if _CLUSTER.search(names[0]) or (must_agree and is_apart):
        value = max(x.labels.get(names[0], "") for x in (one, other))
        raise InputError(
            printable(
                f"Prometheus has more than one {port}, whose series differ in {list_some(names)};"
                f" choose one cluster, as with --select '{names[0]}=\"{value}\"'"
            )
        )
