"""Collects ports from node_exporter, dcgm-exporter, infiniband_exporter and snmp_exporter."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from fabwatch.collectors.base import Collector, CollectorContext, CollectorSettings
from fabwatch.collectors.http import HttpClient, StatusError
from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.prometheus.exposition import SeriesKey, parse_exposition
from fabwatch.formats.prometheus.layout import ScrapeLayout
from fabwatch.formats.prometheus.meanings import is_wanted
from fabwatch.formats.targets import Target, TargetList, host_of, parse_file_sd, parse_targets
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.secret_settings import SecretFile
from fabwatch.model.settings import ConfigPath
from fabwatch.model.source_health import DeadTarget, Exclusion, SourceHealth
from fabwatch.model.state_codec import StateCodec
from fabwatch.runtime.files import Version, naming, read_text, version_of
from fabwatch.util.errors import InputError, ParseError, SourceError
from fabwatch.util.hostnames import matches_any
from fabwatch.util.tasks import DaemonThreadExecutor, cancel
from fabwatch.util.units import list_some, plural

RANK = 9  # After every source that reads a device itself.
_MAX_CONCURRENT = 64
_MAX_CONCURRENT_RETRIES = 32  # Failing hosts have their own limit, so as not to delay the others.
_NODE_EXPORTER = 9100
_MAX_BYTES = 256 << 20
_WAIT_FOR_SCRAPES = 0.5  # Of an interval. A slower exporter's answer joins the next sweep.
_WALK_TIMEOUT, _WAIT_FOR_ALL = 0.9, 0.95  # Of `timeout`. A large switch's walk can take a minute.
_MAX_WALKING = 0.5  # The share of the time for which a switch's processor is kept busy.


class ScrapeSettings(CollectorSettings):
    type: Literal["prometheus"] = "prometheus"  # Exporters that are already installed.
    targets: tuple[TargetList, ...] = ()  # Host lists of `HOST`, `HOST:PORT` or a whole URL.
    file_sd: ConfigPath | None = None  # A Prometheus file_sd file of more targets.
    # A file that holds a bearer token, which is sent to every target.
    token_file: SecretFile | None = None
    ca_file: ConfigPath | None = None  # The PEM certificates to trust. With it, `https` is used.
    # Maps each host interface's name to the name of its RDMA device.
    adapters: dict[str, str] = Field(default_factory=dict)
    exclude: tuple[str, ...] = ()  # Patterns of hosts, devices or `host:device` to leave out.

    @model_validator(mode="after")
    def _has_targets(self) -> Self:
        if not self.targets and not self.file_sd:
            raise ValueError('give targets, such as ["gpu[01-64]:9100"], or file_sd')
        return self

    def build(self, name: str, context: CollectorContext) -> Collector:
        return ScrapeCollector(name, self, context)

    def layout(self, namer: Namer) -> ScrapeLayout:
        return ScrapeLayout(namer, self.adapters, lambda name: matches_any(self.exclude, name))


class Targets:
    """The exporters to scrape, from the config and from a file_sd file."""

    def __init__(self, listed: Sequence[str], file: Path | None, exclude: tuple[str, ...]) -> None:
        self._listed = [each for text in listed for each in parse_targets(text, _NODE_EXPORTER)]
        self._file, self._exclude = file, exclude
        self._version: Version | None = None
        self._current = self._kept([])
        self.problem: str | None = None

    def current(self) -> list[Target]:
        """Return the targets. If the file is missing or half written, the last ones are kept."""
        if self._file:
            try:
                self._reread(self._file)
                self.problem = None
            except InputError as error:
                self.problem = str(error)
        return self._current

    def _reread(self, file: Path) -> None:
        if (version := version_of(file)) != self._version:
            if not (text := read_text(file)).strip():
                raise InputError(f"{file}: it is empty; for no targets, write []")
            with naming(file):
                self._current = self._kept(parse_file_sd(text, _NODE_EXPORTER))
            self._version = version

    def _kept(self, found: list[Target]) -> list[Target]:
        return [
            target
            for target in dict.fromkeys((*self._listed, *found))
            if not matches_any(self._exclude, target.host, host_of(str(target)), str(target))
            and not ((x := target.switch) and matches_any(self._exclude, x, host_of(x)))
        ]


@dataclass(slots=True)
class _Exporter:
    series: tuple[SeriesKey, ...] = ()
    values: list[float] | None = None  # Until a batch takes them.
    time: float = np.nan
    error: str | None = None
    failing_since: float = np.nan
    scrape: asyncio.Task[None] | None = None
    next_walk_at: float = -np.inf


class _Queue:
    """Limits the scrapes that run at once."""

    def __init__(self, timeout: float, ca_file: Path | None) -> None:
        self.client = HttpClient("it", timeout, max_bytes=_MAX_BYTES, ca_file=ca_file)
        self.slots = asyncio.Semaphore(_MAX_CONCURRENT)
        self.retry_slots = asyncio.Semaphore(_MAX_CONCURRENT_RETRIES)


class ScrapeCollector(Collector):
    def __init__(self, name: str, settings: ScrapeSettings, context: CollectorContext) -> None:
        self.source = SourceInfo(name, RANK)
        self._settings, self._context = settings, context
        self._targets = Targets(settings.targets, settings.file_sd, settings.exclude)
        self._layout = settings.layout(Namer(None, context.hosts, context.host_pattern))
        self._arranged: dict[Target, tuple[SeriesKey, ...]] = {}
        self._exporters: dict[Target, _Exporter] = {}
        self._hosts = _Queue(settings.timeout / 4, settings.ca_file)
        self._walks = _Queue(settings.timeout * _WALK_TIMEOUT, settings.ca_file)
        self._skipped_walk = False  # A switch's next walk was not yet due in this sweep.
        self._reader = DaemonThreadExecutor()
        devices = tuple(f"{pattern}/*" for pattern in settings.exclude if ":" in pattern)
        self.exclusion = Exclusion((*settings.exclude, *devices), settings.exclude)

    async def collect(self) -> Batch | list[Batch]:
        await self._set_targets(await self._reader.call(self._targets.current))
        await self._sweep(self._settings.secret("token").read())
        exporters = self._exporters
        failures = list_some(
            [f"{_address(target)} ({x.error})" for target, x in exporters.items() if x.error], 3
        )
        if all(each.values is None for each in exporters.values()):
            if self._skipped_walk:
                return []
            self.note = None
            raise SourceError(f"no exporter answers: {failures}")
        taken = {x: _Exporter(each.series, each.values, each.time) for x, each in exporters.items()}
        for each in exporters.values():
            each.values = None
        batch = await self._reader.call(lambda: self._batch(taken))
        working = sum(bool(each.series) and not each.error for each in exporters.values())
        notes = (
            f"scraping {working:,} of {plural(len(exporters), 'exporter')}",
            failures and f"not {failures}",
            self._targets.problem and f"keeping the last targets: {self._targets.problem}",
            *self._layout.warnings(),
        )
        self.note = "; ".join(filter(None, notes))
        if not batch.ports:
            raise SourceError("the exporters give no port to watch; check targets and exclude")
        return batch

    def describe(self, health: SourceHealth) -> SourceHealth:
        dead = tuple(
            DeadTarget(
                _address(target), self._layout.host(_instance(target)), x.failing_since, x.error
            )
            for target, x in self._exporters.items()
            if x.error
        )
        health = super().describe(health)
        return replace(health, targets=len(self._exporters), failing=len(dead), dead_targets=dead)

    def sync_state(self, codec: StateCodec) -> None:
        self._layout.downs.sync_state(codec.within("last_changes"))

    async def close(self) -> None:
        await self._drop(list(self._exporters))
        await self._hosts.client.close()
        await self._walks.client.close()

    async def _set_targets(self, targets: list[Target]) -> None:
        await self._drop(list(self._exporters.keys() - set(targets)))
        self._exporters = {x: self._exporters.get(x) or _Exporter() for x in targets}
        if not targets:
            raise SourceError(self._targets.problem or "there is no target that is not excluded")

    async def _drop(self, targets: list[Target]) -> None:
        await cancel(*(self._exporters.pop(target).scrape for target in targets))

    async def _sweep(self, token: str | None) -> None:
        exporters = self._exporters.values()
        self._skipped_walk = False
        for target, each in self._exporters.items():
            if self._context.clock() < each.next_walk_at:
                self._skipped_walk = True
            elif not each.scrape or each.scrape.done():
                each.scrape = asyncio.create_task(self._scrape(target, each, token))
        if healthy := [each.scrape for each in exporters if each.scrape and not each.error]:
            wait = _WAIT_FOR_SCRAPES * self._context.interval
            if self._is_only_sweep:
                wait = _WAIT_FOR_ALL * self._settings.timeout
            await asyncio.wait(healthy, timeout=wait)
        for each in exporters:
            if self._is_only_sweep and each.values is None and not each.error:
                each.error, each.failing_since = "its turn came too late", self._context.clock()
        while (
            not self._skipped_walk
            and all(each.values is None for each in exporters)
            and (running := [x.scrape for x in exporters if x.scrape and not x.scrape.done()])
        ):
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)

    async def _scrape(self, target: Target, exporter: _Exporter, token: str | None) -> None:
        scheme = target.scheme or ("https" if self._settings.ca_file else "http")
        url = f"{scheme}://{target}{target.path or '/metrics'}"
        queue = self._walks if target.switch else self._hosts
        async with queue.retry_slots if exporter.error else queue.slots:
            began = self._context.clock()
            try:
                async with queue.client.hold(queue.client.stream(url, token=token)) as body:
                    time = self._context.clock()
                    found = await asyncio.to_thread(
                        lambda: parse_exposition(body.decode(errors="replace"), is_wanted)
                    )
                if not found.series:
                    raise SourceError("it has no series that fabwatch reads")
            except (SourceError, ParseError) as error:
                if not exporter.error:
                    exporter.failing_since = self._context.clock()
                exporter.error = _reason(target, error)
                return
        exporter.series, exporter.values = found.series, found.values
        exporter.time, exporter.error = time, None
        if target.switch:
            exporter.next_walk_at = began + (time - began) / _MAX_WALKING

    def _batch(self, exporters: dict[Target, _Exporter]) -> Batch:
        series = {target: each.series for target, each in exporters.items()}
        if list(series.items()) != list(self._arranged.items()):
            instances = {x: _instance(x) for x in series}
            paired = [(instances[x], each) for x in series for each in series[x]]
            self._layout.arrange(paired, [instances[x] for x in series if x.switch])
            self._arranged = series
        sizes = [len(each) for each in series.values()]
        values = [x.values or np.full(len(x.series), np.nan) for x in exporters.values()]
        times = [x.time if x.values else np.nan for x in exporters.values()]
        return self._layout.batch(self.source, np.concatenate(values), np.repeat(times, sizes))


def _instance(target: Target) -> str:
    return target.switch or f"{target}{target.path or ''}"


def _address(target: Target) -> str:
    return f"{target.switch} through {target}" if target.switch else str(target)


def _reason(target: Target, error: Exception) -> str:
    """Explain a failure. For a switch, only snmp_exporter's answer says what went wrong."""
    if target.switch and isinstance(error, StatusError) and error.status in (400, 500):
        said = error.body[:2000].decode(errors="replace")
        if found := re.search(r"(?:error [\w ]+ target|Unknown (?:module|auth)) .*", said):
            return f"snmp_exporter says: {' '.join(found[0].split())[:200]}"
    return str(error).removeprefix("cannot read from it: ")
