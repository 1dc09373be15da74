"""Reads job throughput from a site's Prometheus."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from yarl import URL

from fabwatch.collectors.base import CollectorContext, Periodic, Source, SourceSettings
from fabwatch.collectors.http import HttpClient, HttpUrl, StatusError
from fabwatch.formats.prometheus.promql import InstantSample, error_message, parse_vector
from fabwatch.formats.targets import host_of
from fabwatch.model.job import JobThroughput, Measure
from fabwatch.model.secret_settings import SecretFile
from fabwatch.model.settings import ConfigPath, Period
from fabwatch.util.errors import ParseError, SourceError
from fabwatch.util.units import DAY, plural

# The first that a series has is used. Prometheus's own `job` names the scrape, not the workload.
_JOB_LABELS = ("workload", "hpc_job", "slurm_job_id", "job_id")
_HOST_LABELS = ("Hostname", "hostname", "host", "node", "instance")
# By GPU first, since MIG and shared GPUs repeat one. DCGM marks a blank with a huge number.
# DCGM 4.6 renamed the field, and the exporter uses whichever name its counters file has.
_DCGM = (
    "avg by ({0}) (avg by ({0}, gpu, UUID)"
    " (DCGM_FI_PROF_PIPE_TENSOR_ACTIVE >= 0 <= 1 or DCGM_FI_PROF_TENSOR_UTIL_RATIO >= 0 <= 1))"
)
_PLAUSIBLE = {Measure.STEP_SECONDS: (1e-6, DAY), Measure.TENSOR_ACTIVITY: (0, 1)}
_BAD_QUERY = (400, 422)
_MAX_BYTES = 64 << 20

_Label = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class PrometheusPaceSettings(SourceSettings):
    type: Literal["prometheus"]  # Queries to a Prometheus server.
    url: HttpUrl = Field(repr=False)  # The server's address.
    token_file: SecretFile | None = None  # A file that holds a bearer token.
    ca_file: ConfigPath | None = None  # PEM certificates to trust in place of the system's.
    every: Period = 30.0  # The time between two readings.
    step_seconds: str | None = None  # PromQL for a job's step time.
    # PromQL for tensor activity. The default reads DCGM's metric, and "" turns it off.
    tensor_activity: str | None = None
    job_label: _Label | None = None  # The label that names a series' job.
    host_label: _Label | None = None  # The label that names a series' host.

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if self.tensor_activity == "" and not self.step_seconds:
            raise ValueError("with tensor_activity turned off, step_seconds needs a query")
        return self

    def build(self, name: str, context: CollectorContext) -> "PrometheusPace":
        return PrometheusPace(self, context.clock)


class PrometheusPace(Source[tuple[JobThroughput, ...]]):
    def __init__(self, settings: PrometheusPaceSettings, clock: Callable[[], float]) -> None:
        self._settings, self._clock = settings, clock
        self._job_labels = (settings.job_label,) if settings.job_label else _JOB_LABELS
        self._host_labels = (settings.host_label,) if settings.host_label else _HOST_LABELS
        activity = settings.tensor_activity
        if activity is None:
            activity = _DCGM.format(", ".join(self._host_labels))
        queries = {Measure.STEP_SECONDS: settings.step_seconds, Measure.TENSOR_ACTIVITY: activity}
        self._queries = {measure: query for measure, query in queries.items() if query}
        self._url = str(URL(settings.url) / "api/v1/query")
        # A query that hangs must leave time for the other.
        self._client = HttpClient(
            "Prometheus",
            settings.timeout / (len(self._queries) + 1),
            max_bytes=_MAX_BYTES,
            ca_file=settings.ca_file,
        )
        self._timer = Periodic(clock, settings.every)

    async def collect(self) -> tuple[JobThroughput, ...]:
        if not self._timer.is_due():
            return ()
        now, token = self._clock(), self._settings.secret("token").read()
        paces: list[JobThroughput] = []
        notes, failures = [], []
        for measure, query in self._queries.items():
            try:
                found, note = self._paces(now, measure, await self._query(query, token))
                paces += found
            except (SourceError, ParseError) as error:
                failures.append(note := str(error))
            notes.append(f"{measure}: {note}")
        if len(failures) == len(self._queries):
            self.note = None
            raise SourceError("; ".join(dict.fromkeys(failures)))
        self._timer.restart(now)
        self.note = "; ".join(notes)
        return tuple(paces)

    async def close(self) -> None:
        await self._client.close()

    async def _query(self, query: str, token: str | None) -> list[InstantSample]:
        try:
            body = await self._client.get(self._url, params={"query": query}, token=token)
        except StatusError as error:
            if error.status in _BAD_QUERY and (reason := error_message(error.body)):
                raise SourceError(f"Prometheus refused the query: {reason}") from None
            raise
        return parse_vector(body)

    def _paces(
        self, now: float, measure: Measure, samples: list[InstantSample]
    ) -> tuple[list[JobThroughput], str]:
        """Average the samples of each job and host over its ranks, and add a note."""
        low, high = _PLAUSIBLE[measure]
        values: dict[tuple[str | None, str | None], list[float]] = {}
        junk = unlabelled = 0
        for labels, value in samples:
            job, host = _first(labels, self._job_labels), _first(labels, self._host_labels)
            if not job and not host:
                unlabelled += 1
            elif low <= value <= high:
                values.setdefault((job, host and host_of(host)), []).append(value)
            else:
                junk += 1
        note = plural(len(values), "sample")
        if junk:
            note += f", skipped {junk} not from {low:g} to {high:g}"
        if unlabelled:
            note += f", skipped {unlabelled} with no job or host (see job_label and host_label)"
        return [
            JobThroughput(now, measure, fmean(each), *whose) for whose, each in values.items()
        ], note


def _first(labels: Mapping[str, str], names: Sequence[str]) -> str | None:
    return next((labels[name] for name in names if labels.get(name)), None)
