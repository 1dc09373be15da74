"""Sends alerts to Alertmanager's API v2.

Alertmanager identifies an alert by its labels. They therefore hold only the severity, the place,
and values that last as long as the incident. If one changes, the old alert is ended.
"""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, Literal

import aiohttp
from pydantic import Field, SecretStr, field_validator

from fabwatch.model.alert import Alert, AlertType
from fabwatch.model.finding import Severity
from fabwatch.model.secret_settings import SecretFile, SecretVariable
from fabwatch.model.settings import Period
from fabwatch.util.errors import InputError
from fabwatch.util.tasks import yielding
from fabwatch.util.units import MINUTE, iso_time
from fabwatch_exporters.receivers.base import Receiver
from fabwatch_exporters.receivers.endpoint import Endpoint, HttpSettings, Reply, encoded
from fabwatch_exporters.receivers.message import message

_PATH = "/api/v2/alerts"
_OWN_LABELS = ("alertname", "fabric", "key", "severity")
_REPEATS_AHEAD = 4  # As in Prometheus, so that a lost repeat or a restart ends no alert.
_MAX_SKEW = 5.0  # Seconds, from Alertmanager's clock.
_TEST_LASTS = 5 * MINUTE  # Longer than a usual group_wait.

_Labels = dict[str, str]


class AlertmanagerSettings(HttpSettings):
    type: Literal["alertmanager"]  # One Alertmanager.
    repeat_every: Period = MINUTE  # How often firing alerts are sent again.
    labels: dict[str, str] = Field(default_factory=dict)  # Labels to add to every alert.
    token_file: SecretFile | None = None  # A file that holds a bearer token.
    token_env: SecretVariable | None = None  # Or an environment variable that holds it.

    @field_validator("labels")
    @classmethod
    def _check_labels(cls, labels: dict[str, str]) -> dict[str, str]:
        for name in labels:
            if name in _OWN_LABELS:
                raise ValueError(f"fabwatch sets the label {name!r} itself; choose another name")
            if not re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_]*", name):
                raise ValueError(f"{name!r} is not a valid label name; use letters, digits and _")
        return labels

    def build(self) -> Receiver:
        url, token = self.address(), self.secret("token").read()
        if token and (url.user or url.password):
            raise InputError("give a token or a password in the address, not both")
        path = url.raw_path.rstrip("/").removesuffix(_PATH) + _PATH
        endpoint = Endpoint(self, url.with_path(path, encoded=True).with_query(url.query))
        return Alertmanager(endpoint, token, self.labels, self.repeat_every)


class Alertmanager(Receiver):
    wants = frozenset(AlertType) - {AlertType.ACKNOWLEDGED, AlertType.REPORT}
    max_in_flight = 200

    def __init__(
        self,
        endpoint: Endpoint,
        token: str | None,
        labels: Mapping[str, str],
        repeat_every: float,
    ) -> None:
        self._endpoint, self._labels = endpoint, labels
        self._token = SecretStr(token) if token else None
        self.repeat_every, self._lifetime = repeat_every, _REPEATS_AHEAD * repeat_every
        self._epoch = time.time() - time.monotonic()  # Of Alertmanager's clock.
        # By key, the labels that are firing. If a restart loses them, the alert lapses by itself.
        self._firing: dict[str, _Labels] = {}

    async def send(self, session: aiohttp.ClientSession, alerts: Sequence[Alert]) -> None:
        """Send the alerts. If our clock differs from Alertmanager's, resend them with its time."""
        began = time.monotonic()
        date, ended = (await self._post(session, alerts)).date, time.monotonic()
        if date and not began - _MAX_SKEW < date - self._epoch < ended + _MAX_SKEW:
            self._epoch = date - ended
            await self._post(session, alerts)

    async def _post(self, session: aiohttp.ClientSession, alerts: Sequence[Alert]) -> Reply:
        # An alert may have waited for longer than it would live.
        now = self._epoch + time.monotonic()
        changes: dict[str, _Labels] = {}  # Empty for an alert that ends.
        body = [x async for alert in yielding(alerts) for x in self._entries(alert, now, changes)]
        token = self._token and self._token.get_secret_value()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        reply = await self._endpoint.exchange(session, encoded(body), headers)
        reply.check()
        self._firing |= changes
        for key in (key for key, labels in changes.items() if not labels):
            del self._firing[key]
        return reply

    def _entries(
        self, alert: Alert, now: float, changes: dict[str, _Labels]
    ) -> Iterator[dict[str, Any]]:
        incident, common = alert.incident, {**alert.place, **self._labels, "fabric": alert.fabric}
        if incident is None:
            own = {"alertname": "FabwatchTest", "key": alert.id, "severity": Severity.INFO}
            yield self._entry(alert, common | own, now, now + _TEST_LASTS)
            return
        key, severity = incident["key"], incident["severity"]
        labels = common | {"alertname": "FabwatchIncident", "key": key, "severity": severity}
        opened = min(datetime.fromisoformat(incident["opened_at"]).timestamp(), now)
        was = changes.get(key, self._firing.get(key)) or labels | {
            "severity": alert.was or severity
        }
        if was != labels:
            yield self._entry(alert, was, opened, now)
        is_over = incident["state"] == "resolved"
        yield self._entry(alert, labels, opened, now if is_over else now + self._lifetime)
        changes[key] = {} if is_over else labels

    def _entry(self, alert: Alert, labels: _Labels, starts: float, ends: float) -> dict[str, Any]:
        text, incident = message(alert), alert.incident
        annotations = {"summary": text.headline, "description": "\n".join(text.lines)}
        return {
            "labels": labels,
            "annotations": annotations | ({"kind": incident["kind"]} if incident else {}),
            "startsAt": iso_time(starts),
            "endsAt": iso_time(ends),
            **({"generatorURL": text.url} if text.url else {}),
        }
