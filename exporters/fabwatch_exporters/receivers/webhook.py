"""Posts each alert as JSON, for a site's own automation."""

import hmac
import time
from collections.abc import Sequence
from typing import Literal

import aiohttp
from pydantic import SecretStr

from fabwatch.model.alert import Alert
from fabwatch.model.secret_settings import SecretFile, SecretVariable
from fabwatch_exporters.receivers.base import Receiver
from fabwatch_exporters.receivers.endpoint import Endpoint, HttpSettings, encoded


class WebhookSettings(HttpSettings):
    type: Literal["webhook"]  # A POST of JSON.
    # A file that holds a secret, with which each request is signed.
    secret_file: SecretFile | None = None
    secret_env: SecretVariable | None = None  # Or an environment variable that holds it.

    def build(self) -> Receiver:
        return Webhook(Endpoint(self), self.secret("secret").read())


class Webhook(Receiver):
    def __init__(self, endpoint: Endpoint, secret: str | None) -> None:
        self._endpoint, self._secret = endpoint, SecretStr(secret) if secret else None

    async def send(self, session: aiohttp.ClientSession, alerts: Sequence[Alert]) -> None:
        for alert in alerts:
            body = encoded(alert.to_json())
            headers = {"X-Fabwatch-Event-Id": alert.id, **self._signature(body)}
            await self._endpoint.post(session, body, headers)

    def _signature(self, body: bytes) -> dict[str, str]:
        if self._secret is None:
            return {}
        now = str(int(time.time()))  # Each attempt is signed anew, so a retry is not a replay.
        key, signed = self._secret.get_secret_value().encode(), f"{now}.".encode() + body
        return {
            "X-Fabwatch-Timestamp": now,
            "X-Fabwatch-Signature": f"sha256={hmac.new(key, signed, 'sha256').hexdigest()}",
        }
