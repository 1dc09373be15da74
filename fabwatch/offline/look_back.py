"""A time range from a Prometheus server, as the steps that a daemon would have taken."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from fabwatch.collectors.scrape.collector import RANK, ScrapeSettings
from fabwatch.config.schema import Config
from fabwatch.formats.prometheus.exposition import SeriesKey
from fabwatch.formats.prometheus.layout import ScrapeLayout
from fabwatch.formats.prometheus.meanings import meaning_of
from fabwatch.formats.prometheus.promql import RangeSeries
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.topology import Port
from fabwatch.offline.history import PrometheusServer
from fabwatch.util.arrays import Doubles
from fabwatch.util.errors import InputError
from fabwatch.util.units import HOUR, MINUTE, duration_text, iso_time

_SAMPLES_AT_ONCE = 1_000_000
_MAX_STEPS_AT_ONCE, _FIRST_STEPS = 240, 4
_USUAL_MAX_STEPS = 10_000
_STALE = 5 * MINUTE  # Prometheus itself expects a sample this often.
_EXPORTERS = SourceInfo("exporters", RANK)


class LookBack:
    def __init__(
        self, server: PrometheusServer, config: Config, start: float, end: float, step: float | None
    ) -> None:
        self._server, self._config, self.end = server, config, round(end, 3)
        self._layouts: dict[SourceInfo, ScrapeLayout] = {}
        self._names = server.names(start, end)
        self.start, spacing = self._first_samples(round(start, 3))
        shortest = step or (self.end - self.start) / _USUAL_MAX_STEPS
        self.interval = round(max(shortest, spacing, 1.0), 3)
        self._max_fetch = max(_STALE, 2 * spacing)  # Of a longer step, only this much is fetched.
        self.warnings = server.warnings  # It grows as the steps are read.
        if step and step < 0.9 * spacing:
            self.warnings.append(f"samples are {duration_text(spacing)} apart, so that is the step")
        if self.start - start > max(2 * self.interval, _STALE):
            self.warnings.append(f"Prometheus has no samples before {iso_time(self.start)}")
        self._steps = self._read()
        self._first = list(itertools.islice(self._steps, _FIRST_STEPS))
        batches = (batch for _, each in self._first for batch in each)
        self.ports: tuple[Port, ...] = tuple({x: None for each in batches for x in each.ports})
        if not self.ports:
            raise InputError("Prometheus has no series of a port that is not excluded")

    def steps(self) -> Iterator[tuple[float, list[Batch]]]:
        return itertools.chain(self._first, self._steps)

    def _first_samples(self, start: float) -> tuple[float, float]:
        """Find the time of the first sample, and the sample spacing of the slowest exporter."""
        after, span, found = start - 0.001, _STALE, list[RangeSeries]()
        names = [name for name in self._names if meaning_of(name)]
        while names and after < self.end and not found:
            until = min(after + span, self.end)
            found = self._server.samples(names, after, until)
            after, span = until, min(2 * span, HOUR)
        if not found:
            raise InputError(
                f"from {iso_time(start)} to {iso_time(self.end)}, Prometheus has no series of"
                " node_exporter, dcgm-exporter, infiniband_exporter or fabwatch; check the times"
                " and --select"
            )
        first = min(float(each.times[0]) for each in found)
        for span in (2 * _STALE + 1, HOUR + 1, 6 * HOUR):
            gaps = defaultdict(list)
            for each in self._server.samples(names, first - 1, min(first + span, self.end)):
                if each.times.size > 1:
                    gaps[each.labels.get("__name__")].append(np.median(np.diff(each.times)))
            if gaps:
                return first, float(max(np.median(each) for each in gaps.values()))
        return first, MINUTE

    def _read(self) -> Iterator[tuple[float, list[Batch]]]:
        # Half a step early, so that a scrape's jitter does not move it from one step to the next.
        origin = self.start - self.interval / 2
        done, count = 0, _FIRST_STEPS
        silent: list[float] = []
        while origin + done * self.interval < self.end:
            edges = (origin + self.interval * np.arange(done, done + count + 1)).round(3)
            found = self._fetch(np.minimum(edges, self.end))
            for edge, (now, batches) in zip(edges[1:], self._cut(found, edges), strict=True):
                if batches:  # Silence counts only between samples, not after the last.
                    yield from ((time, []) for time in silent)
                    silent = []
                    yield now, batches
                else:
                    silent.append(float(edge))
            samples = max(1, sum(each.times.size for each in found), len(found) * count)
            done += count
            if found:
                count = min(max(1, count * _SAMPLES_AT_ONCE // samples), _MAX_STEPS_AT_ONCE)

    def _fetch(self, edges: Doubles) -> list[RangeSeries]:
        spans = [(edges[0], edges[-1])]
        if self.interval > 2 * self._max_fetch:
            ends = np.unique(np.maximum(edges[1:], self.start))
            spans = [(end - self._max_fetch, end) for end in ends]
        return [x for span in spans for x in self._server.samples(self._names, *map(float, span))]

    def _cut(self, found: list[RangeSeries], edges: Doubles) -> Iterator[tuple[float, list[Batch]]]:
        by_source: dict[SourceInfo, dict[SeriesKey, list[RangeSeries]]] = defaultdict(dict)
        # By their last samples, so that of two cablings of one port the later wins.
        for each in sorted(found, key=lambda x: x.times[-1]):
            series = SeriesKey.from_labels(each.labels.get("__name__", ""), each.labels)
            pieces = by_source[source := _source(each)].pop(series, [])
            by_source[source][series] = [*pieces, each]
        tables = []
        for source, histories in by_source.items():
            layout = self._layouts[source] = self._layouts.get(source) or self._layout()
            layout.arrange([(dict(x.labels).get("instance", "host"), x) for x in histories])
            tables.append((source, layout, *_last_in_each_step(list(histories.values()), edges)))
        for step in range(len(edges) - 1):
            batches = [
                layout.batch(source, values[step], times[step])
                for source, layout, values, times in tables
                if not np.isnan(times[step]).all()
            ]
            batches = [each for each in batches if np.any(each.time)]
            yield max((float(np.max(each.time)) for each in batches), default=0.0), batches

    def _layout(self) -> ScrapeLayout:
        """Create a layout that names and excludes ports as the configured scraper would."""
        sections = (x for x in self._config.collector if isinstance(x, ScrapeSettings))
        namer = self._config.namer(lambda warning: None)
        section = next(sections, None)
        return section.layout(namer) if section else ScrapeLayout(namer, {})


def _source(series: RangeSeries) -> SourceInfo:
    """Give each fabwatch daemon its own source, since each counts from its own start."""
    if series.labels.get("__name__", "").startswith("fabwatch_"):
        return SourceInfo(f"fabwatch at {series.labels.get('instance')}")
    return _EXPORTERS


def _last_in_each_step(series: list[list[RangeSeries]], edges: Doubles) -> tuple[Doubles, Doubles]:
    """Return values and times by step and series, with NaN where a step has no sample."""
    values, times = np.full((2, len(edges) - 1, len(series)), np.nan)
    for column, pieces in enumerate(series):
        for piece in pieces:
            ends = np.searchsorted(piece.times, edges, side="right")
            steps = np.flatnonzero(np.diff(ends))
            last = ends[steps + 1] - 1
            values[steps, column], times[steps, column] = piece.values[last], piece.times[last]
    return values, times
