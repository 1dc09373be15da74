"""Sends alerts to PagerDuty's Events API v2. The incident's key deduplicates two daemons."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import aiohttp
from pydantic import SecretStr, model_validator

from fabwatch.model.alert import Alert, AlertType
from fabwatch.model.finding import Severity
from fabwatch.model.secret_settings import SecretFile, SecretVariable
from fabwatch.model.wording import shared_part
from fabwatch.util.units import iso_time
from fabwatch_exporters.receivers.base import Receiver
from fabwatch_exporters.receivers.endpoint import Endpoint, HttpSettings, encoded
from fabwatch_exporters.receivers.escaping import cut, escape_mentions, escaped_within
from fabwatch_exporters.receivers.message import LINK_TEXT, message

_SUMMARY_LIMIT, _MAX_NAME, _MAX_LINES = 1024, 255, 50
_ACTIONS = {AlertType.ACKNOWLEDGED: "acknowledge", AlertType.RESOLVED: "resolve"}


class PagerDutySettings(HttpSettings):
    default_url: ClassVar[str] = "https://events.pagerduty.com/v2/enqueue"

    type: Literal["pagerduty"]  # A PagerDuty service.
    routing_key: SecretStr | None = None  # The key of an Events API v2 integration.
    routing_key_file: SecretFile | None = None  # Or a file that holds it.
    routing_key_env: SecretVariable | None = None  # Or an environment variable that holds it.

    @model_validator(mode="after")
    def _check_routing_key_is_given(self) -> Self:
        self.require_secret("routing_key")
        return self

    def build(self) -> Receiver:
        routing_key = self.secret("routing_key").read()
        assert routing_key is not None
        return PagerDuty(Endpoint(self), SecretStr(routing_key))


class PagerDuty(Receiver):
    wants = frozenset(AlertType) - {AlertType.REPORT}

    def __init__(self, endpoint: Endpoint, routing_key: SecretStr) -> None:
        self._endpoint, self._routing_key = endpoint, routing_key

    async def send(self, session: aiohttp.ClientSession, alerts: Sequence[Alert]) -> None:
        for alert in alerts:
            event = {
                "routing_key": self._routing_key.get_secret_value(),
                "event_action": _ACTIONS.get(alert.type, "trigger"),
                "dedup_key": alert.incident["key"] if alert.incident else alert.id,
            }
            details = {} if alert.type in _ACTIONS else _trigger(alert)
            await self._endpoint.post(session, encoded(event | details))


def _trigger(alert: Alert) -> dict[str, Any]:
    text, incident = message(alert).first(_MAX_LINES), alert.incident
    fabric = cut(escape_mentions(alert.fabric), _MAX_NAME) or "fabwatch"
    payload: dict[str, Any] = {
        "summary": escaped_within(text.headline, str, _SUMMARY_LIMIT),
        "source": fabric,
        "severity": incident["severity"] if incident else Severity.INFO,
        "timestamp": iso_time(alert.time),
        "custom_details": {"message": "\n".join(text.lines)},
    }
    if incident:
        payload["class"] = incident["kind"]
        ends = incident["ports"] if len(incident["ports"]) <= 2 else ()
        link = " ↔ ".join(f"{port['node']}:{port['port']}" for port in ends)
        if component := shared_part(incident) or link:
            payload["component"] = cut(escape_mentions(component), _MAX_NAME)
    links = [{"href": text.url, "text": LINK_TEXT}] if text.url else []
    return {"payload": payload, "client": "fabwatch", "links": links}
