"""What HTTP receivers share: their settings, and one POST. No error holds the address."""

import json
import math
import os
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import ClassVar, NamedTuple, Self

import aiohttp
from pydantic import ConfigDict, SecretStr, model_validator
from yarl import URL

from fabwatch.model.settings import ConfigPath
from fabwatch.util.errors import InputError
from fabwatch.util.units import HOUR
from fabwatch_exporters.receivers.base import DeliveryError, ReceiverSettings
from fabwatch_exporters.receivers.proxy import proxy_for
from fabwatch_exporters.receivers.secret import Secret, SecretFile, SecretVariable

_BAD_MESSAGE = (400, 409, 413, 422)  # Any other refusal would meet the next alert too.
_MAX_WAIT = HOUR
_MAX_BYTES_READ = 4096
_HINTS = {
    **dict.fromkeys((301, 302, 303, 307, 308), ": give the address that it redirects to"),
    **dict.fromkeys((401, 403), ": check the credentials"),
    **dict.fromkeys((404, 410), ": check the address"),
    407: ": check the proxy's credentials",
}


class HttpSettings(ReceiverSettings):
    model_config = ConfigDict(hide_input_in_errors=True)
    default_url: ClassVar[str] = ""

    url: SecretStr | None = None  # The address.
    url_file: SecretFile | None = None  # Or a file that holds it.
    url_env: SecretVariable | None = None  # Or a variable that holds it.
    ca_file: ConfigPath | None = None  # The PEM certificates to trust, not the system's.
    # A web proxy, as `http://HOST:PORT`, or `none`. By default `$HTTPS_PROXY` or `$HTTP_PROXY`.
    proxy: SecretStr | None = None

    @property
    def _url(self) -> Secret:
        return Secret("url", self.url_file, self.url_env, self.url)

    @model_validator(mode="after")
    def _one_url(self) -> Self:
        self._url.check(required=not self.default_url)
        return self

    def address(self) -> URL:
        given = self._url.read()
        text = given.get_secret_value() if given else self.default_url
        with suppress(ValueError):
            url = URL(text)
            if url.scheme in ("http", "https") and url.host and " " not in text:
                return URL(text, encoded=True)  # A signed address must go as it was written.
        raise InputError(
            f"{self._url.origin} must hold an address that starts with http:// or https://"
        )

    def endpoint(self, url: URL | None = None) -> "Endpoint":
        try:
            trust = ssl.create_default_context(cafile=self.ca_file) if self.ca_file else None
        except ssl.SSLError:
            raise InputError(f"ca_file {self.ca_file}: expected certificates in PEM") from None
        except OSError as error:
            raise InputError(f"ca_file {self.ca_file}: {error.strerror}") from None
        url = url or self.address()
        proxy = proxy_for(url, self.proxy.get_secret_value() if self.proxy else None)
        return Endpoint(url, self.timeout, trust, proxy)


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes  # Only of a 429. It is never shown, since a server may quote the request.
    sender: str = "it"

    @property
    def date(self) -> float | None:
        """The time by the server's clock."""
        return _http_date(self.headers.get("Date", ""))

    @property
    def wait(self) -> float | None:
        text = self.headers.get("Retry-After", "")
        if (until := _http_date(text)) is not None:
            return seconds(max(0.0, until - (self.date or time.time())))
        return seconds(text)

    def check(self, wait: float | None = None) -> None:
        if self.status >= 300:
            raise DeliveryError(
                f"{self.sender} answered HTTP {self.status}{_HINTS.get(self.status, '')}",
                retry=self.status not in _BAD_MESSAGE,
                wait=self.wait if wait is None else wait,
            )


class Endpoint:
    def __init__(
        self, url: URL, timeout: float, trust: ssl.SSLContext | None, proxy: URL | None
    ) -> None:
        self._url, self._timeout, self._trust = url, aiohttp.ClientTimeout(total=timeout), trust
        self._proxy = proxy

    async def post(
        self, session: aiohttp.ClientSession, body: bytes, headers: Mapping[str, str] | None = None
    ) -> None:
        (await self.exchange(session, body, headers)).check()

    async def exchange(
        self, session: aiohttp.ClientSession, body: bytes, headers: Mapping[str, str] | None = None
    ) -> Reply:
        via = " through the proxy" if self._proxy else ""
        sender = "it, or the proxy," if self._proxy and self._url.scheme == "http" else "it"
        try:
            async with session.post(
                self._url,
                data=body,
                headers={"Content-Type": "application/json", **(headers or {})},
                timeout=self._timeout,
                ssl=self._trust or True,
                proxy=self._proxy,
                allow_redirects=False,  # It would turn the POST into a GET, and lose the alert.
            ) as reply:
                text = await reply.content.read(_MAX_BYTES_READ) if reply.status == 429 else b""
                return Reply(reply.status, reply.headers, text, sender)
        except TimeoutError:
            reason = f"no answer in {self._timeout.total:g} s{via}"
        except aiohttp.ClientHttpProxyError as error:
            reason = f"the proxy answered HTTP {error.status}"
        except aiohttp.ClientProxyConnectionError as error:
            reason = f"cannot reach the proxy: {_reason(error)}"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            reason = f"cannot reach it{via}: {_reason(error)}"
        raise DeliveryError(reason)  # Out here, it keeps no hold on an error that has the address.


def encoded(body: object) -> bytes:
    return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def seconds(value: object) -> float | None:
    """A wait that a server asks for, if it makes sense."""
    with suppress(ValueError):
        if 0 <= (wait := float(str(value))) < math.inf:
            return min(wait, _MAX_WAIT)
    return None


def _http_date(text: str) -> float | None:
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(text).timestamp()
    return None


def _reason(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted (see ca_file)"
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its name does not resolve"
    number = getattr(error, "errno", None)
    return os.strerror(number) if number else type(error).__name__
