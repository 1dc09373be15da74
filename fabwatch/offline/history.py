"""Raw samples from a Prometheus server.

A range query repeats a stale value for five minutes, under the time of its own step. A range
selector gives each sample once, with the time at which it was scraped.
"""

import asyncio
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fabwatch.collectors.http import HttpClient, StatusError
from fabwatch.formats.prometheus.meanings import is_wanted
from fabwatch.formats.prometheus.promql import (
    RangeSeries,
    error_message,
    parse_label_values,
    parse_matrix,
)
from fabwatch.util.errors import InputError, ParseError, SourceError
from fabwatch.util.net import parse_url
from fabwatch.util.secret import Secret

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
