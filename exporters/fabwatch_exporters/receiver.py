"""What every receiver of alerts shares: its settings, and one HTTP POST."""

import os
import time
from email.utils import parsedate_to_datetime
from typing import Any, Protocol, Self

import aiohttp
from pydantic import SecretStr, model_validator
from yarl import URL

from fabwatch.model.errors import FabwatchError, InputError
from fabwatch.model.finding import Severity
from fabwatch.model.incident import Event
from fabwatch.model.settings import ConfigPath, Period, Settings

_RETRYABLE = (408, 425, 429)


class DeliveryError(FabwatchError):
    """Its text never holds the URL, which is a secret."""

    def __init__(self, message: str, retry: bool = True, wait: float | None = None) -> None:
        super().__init__(message)
        self.retry, self.wait = retry, wait


class Receiver(Protocol):
    async def send(self, session: aiohttp.ClientSession, event: Event) -> None:
        """Raise DeliveryError unless the event was accepted."""


class ReceiverSettings(Settings):
    name: str | None = None  # In logs and metrics. The default is the type.
    url: SecretStr | None = None
    url_file: ConfigPath | None = None
    url_env: str | None = None
    min_severity: Severity = Severity.WARNING
    timeout: Period = 10.0

    @model_validator(mode="after")
    def _one_url(self) -> Self:
        if [self.url, self.url_file, self.url_env].count(None) != 2:
            raise ValueError("give exactly one of url, url_file and url_env")
        return self

    def build(self, fabric: str) -> Receiver:
        raise NotImplementedError

    def endpoint(self) -> "Endpoint":
        if self.url_file:
            try:
                text, origin = self.url_file.read_text(errors="replace"), str(self.url_file)
            except OSError as error:
                raise InputError(f"url_file {self.url_file}: {error.strerror}") from None
        elif self.url_env:
            text, origin = os.environ.get(self.url_env, ""), f"the variable {self.url_env}"
        else:
            text, origin = self.url.get_secret_value() if self.url else "", "url"
        try:
            url = URL(text.strip())
        except ValueError:
            url = URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise InputError(f"{origin} must hold an address that starts with http:// or https://")
        return Endpoint(url, self.timeout)


class Endpoint:
    def __init__(self, url: URL, timeout: float) -> None:
        self._url, self._timeout = url, aiohttp.ClientTimeout(total=timeout)

    async def post(self, session: aiohttp.ClientSession, body: dict[str, Any]) -> None:
        try:
            # A redirect would turn the POST into a GET, and lose the alert in silence.
            async with session.post(
                self._url, json=body, timeout=self._timeout, allow_redirects=False
            ) as reply:
                status, wait = reply.status, _seconds(reply.headers.get("Retry-After", ""))
        except TimeoutError:
            raise DeliveryError(f"no answer in {self._timeout.total:g} s") from None
        except aiohttp.ClientError as error:
            raise DeliveryError(f"cannot reach it ({type(error).__name__})") from None
        if status >= 300:
            retry = status >= 500 or status in _RETRYABLE
            raise DeliveryError(f"it answered HTTP {status}", retry, wait)


def _seconds(retry_after: str) -> float | None:
    if retry_after.isdecimal():
        return float(retry_after)
    try:
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    except ValueError:
        return None
