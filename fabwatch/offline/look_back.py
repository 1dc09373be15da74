"""A time range from a Prometheus server, as the steps that a daemon would have taken.

A range query repeats a stale value for five minutes, under the time of its own step. So this reads
range selectors, which give each sample once, with the time at which it was scraped.
"""

import asyncio
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from fabwatch.collectors.http import HttpClient, StatusError
from fabwatch.collectors.scrape.collector import RANK, ScrapeSettings
from fabwatch.config.schema import Config
from fabwatch.formats.prometheus.exposition import SeriesKey
from fabwatch.formats.prometheus.layout import ScrapeLayout
from fabwatch.formats.prometheus.meanings import is_wanted, meaning_of
from fabwatch.formats.prometheus.promql import (
    RangeSeries,
    error_message,
    parse_label_values,
    parse_matrix,
)
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.topology import Port
from fabwatch.offline.namesakes import refuse_namesakes
from fabwatch.util.arrays import Doubles
from fabwatch.util.errors import InputError, ParseError, SourceError
from fabwatch.util.net import parse_url
from fabwatch.util.secret import Secret
from fabwatch.util.units import HOUR, MINUTE, duration_text, iso_time

_SAMPLES_AT_ONCE = 1_000_000
_MAX_STEPS_AT_ONCE, _FIRST_STEPS = 240, 4
_USUAL_MAX_STEPS = 10_000
_STALE = 5 * MINUTE  # Prometheus itself expects a sample this often.
_EXPORTERS = SourceInfo("exporters", RANK)
_TIMEOUT = 150  # Longer than Prometheus gives a query.
_MAX_BYTES = 256 << 20
_NAMES_AT_ONCE = 40  # Proxies limit an address to a few thousand bytes.
_MIN_RANGE = 30.0
_MATCHER = r"""\s*[A-Za-z_]\w*\s*(?:=~|!~|!=|=)\s*(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')\s*"""
_SELECTOR = re.compile(rf"{_MATCHER}(?:,{_MATCHER})*")
_TOO_MUCH = re.compile(r"too many|limit|exceed|more than|timed out", re.IGNORECASE)


class PrometheusServer:
    def __init__(
        self, url: str, select: str, token_file: Path | None, ca_file: Path | None
    ) -> None:
        if not (parts := parse_url(url)):
            raise InputError("--prometheus: expected an address such as http://prometheus:9090")
        self._url = parts
        self._select = select.strip().removeprefix("{").removesuffix("}")
        if self._select and not _SELECTOR.fullmatch(self._select):
            raise InputError("""--select: expected labels to match, such as 'cluster="a"'""")
        try:
            self._token = Secret("token", token_file).read()
        except InputError as error:
            raise InputError(f"--token-file: {error}") from None
        self._client = HttpClient("Prometheus", _TIMEOUT, max_bytes=_MAX_BYTES, ca_file=ca_file)
        self._loop = asyncio.Runner()
        self.warnings: list[str] = []

    def names(self, start: float, end: float) -> list[str]:
        """List the names of the server's series that fabwatch reads."""
        span = {"start": f"{start:.3f}", "end": f"{end:.3f}"}
        try:
            names = parse_label_values(self._get("label/__name__/values", span))
        except ParseError as error:
            raise SourceError(str(error)) from None
        return [name for name in names if re.fullmatch(r"\w+", name) and is_wanted(name)]

    def samples(self, names: list[str], after: float, until: float) -> list[RangeSeries]:
        """Fetch raw samples. One series may come in several pieces, in time order."""
        groups = (names[at : at + _NAMES_AT_ONCE] for at in range(0, len(names), _NAMES_AT_ONCE))
        return [each for group in groups for each in self._in_pieces(group, after, until)]

    def close(self) -> None:
        self._loop.run(self._client.close())
        self._loop.close()

    def _in_pieces(self, names: list[str], after: float, until: float) -> list[RangeSeries]:
        """Run a query, halving it for as long as the server refuses it as too large."""
        try:
            return self._query(names, after, until)
        except (SourceError, ParseError) as error:
            if not _TOO_MUCH.search(str(error)):
                raise SourceError(str(error)) from None
            if until - after <= _MIN_RANGE and len(names) == 1:
                raise SourceError(f"{error}; ask for fewer series with --select") from None
        if until - after > _MIN_RANGE:
            middle = round((after + until) / 2, 3)
            halves = (names, after, middle), (names, middle, until)
        else:
            cut = len(names) // 2
            halves = (names[:cut], after, until), (names[cut:], after, until)
        return [each for half in halves for each in self._in_pieces(*half)]

    def _query(self, names: list[str], after: float, until: float) -> list[RangeSeries]:
        matchers = ",".join(filter(None, (f'__name__=~"{"|".join(names)}"', self._select)))
        query = f"{{{matchers}}}[{round((until - after) * 1000) + 1}ms]"
        found, warnings = parse_matrix(self._get("query", {"query": query, "time": f"{until:.3f}"}))
        for warning in (f"Prometheus warns: {each}" for each in warnings):
            self.warnings += [] if warning in self.warnings else [warning]
        # The shipped recording rules only rename fabwatch's own series, which are read as well.
        found = [each for each in found if "from_fabwatch" not in each.labels]
        # Versions differ on whether a range includes its start.
        inside = ((x, np.flatnonzero((x.times > after) & (x.times <= until))) for x in found)
        return [RangeSeries(x.labels, x.times[at], x.values[at]) for x, at in inside if at.size]

    def _get(self, path: str, params: Mapping[str, str]) -> bytes:
        url = f"{self._url._replace(query='', fragment='').geturl().rstrip('/')}/api/v1/{path}"
        try:
            return self._loop.run(self._client.get(url, params=params, token=self._token))
        except StatusError as error:
            if reason := error_message(error.body):
                raise SourceError(f"Prometheus refused the query: {reason}") from None
            raise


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
                " node_exporter, dcgm-exporter, infiniband_exporter, snmp_exporter or fabwatch;"
                " check the times and --select"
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
                    if edge >= self.end:
                        batches = [replace(batch, is_last=True) for batch in batches]
                    yield now, batches
                else:
                    silent.append(float(edge))
            samples = max(1, sum(each.times.size for each in found), len(found) * count)
            done += count
            if found:
                count = min(max(1, count * _SAMPLES_AT_ONCE // samples), _MAX_STEPS_AT_ONCE)
        self.warnings += [each for layout in self._layouts.values() for each in layout.warnings()]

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
        tables, placed = [], []
        for source, histories in by_source.items():
            layout = self._layouts[source] = self._layouts.get(source) or self._layout()
            keys = [(dict(x.labels).get("instance", "host"), x) for x in histories]
            layout.arrange(keys)
            for place, port, meaning in layout.placed(keys):
                key = keys[place][1]
                placed += [(port, meaning, key, piece) for piece in histories[key]]
            tables.append((source, layout, *_last_in_each_step(list(histories.values()), edges)))
        refuse_namesakes(placed)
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
