"""The settings and the POST request that HTTP receivers share. No error quotes the address."""

import json
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from ipaddress import ip_address, ip_network
from typing import ClassVar, NamedTuple, Self
from urllib.request import getproxies, proxy_bypass

import aiohttp
from pydantic import SecretStr, model_validator
from yarl import URL

from fabwatch.model.secret_settings import SecretFile, SecretVariable
from fabwatch.model.settings import ConfigPath
from fabwatch.util.errors import InputError
from fabwatch.util.net import explain_error, explain_status, parse_url, tls_context
from fabwatch.util.units import HOUR
from fabwatch_exporters.receivers.base import DeliveryError, ReceiverSettings

_BAD_MESSAGE = (400, 409, 413, 422)  # Any other error status would also meet the next alert.
_MAX_WAIT = HOUR
_MAX_BYTES_READ = 4096
_LOCAL = ("127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "::1/128", "fc00::/7")


class HttpSettings(ReceiverSettings):
    default_url: ClassVar[str] = ""

    url: SecretStr | None = None  # The address to send to.
    url_file: SecretFile | None = None  # Or a file that holds it.
    url_env: SecretVariable | None = None  # Or an environment variable that holds it.
    ca_file: ConfigPath | None = None  # PEM certificates to trust in place of the system's.
    # A web proxy, as `http://HOST:PORT`, or `none`. By default `$HTTPS_PROXY` or `$HTTP_PROXY`.
    proxy: SecretStr | None = None

    @model_validator(mode="after")
    def _check_url_is_given(self) -> Self:
        if not self.default_url:
            self.require_secret("url")
        return self

    def address(self) -> URL:
        secret = self.secret("url")
        text = secret.read() or self.default_url
        if parse_url(text) and " " not in text:
            return URL(text, encoded=True)  # A signed address must be sent as it was written.
        raise InputError(
            f"{secret.origin} must hold an address that starts with http:// or https://"
        )


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes  # Read only after a 429. It is never shown, since a server may quote the request.
    sender: str = "the receiver"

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
                explain_status(self.sender, self.status),
                retry=self.status not in _BAD_MESSAGE,
                wait=self.wait if wait is None else wait,
            )


class Endpoint:
    def __init__(self, settings: HttpSettings, url: URL | None = None) -> None:
        self._trust = tls_context(settings.ca_file) if settings.ca_file else None
        self._url = url or settings.address()
        self._timeout = aiohttp.ClientTimeout(total=settings.timeout)
        proxy = settings.proxy.get_secret_value() if settings.proxy else None
        self._proxy = proxy_for(self._url, proxy)

    async def post(
        self, session: aiohttp.ClientSession, body: bytes, headers: Mapping[str, str] | None = None
    ) -> None:
        (await self.exchange(session, body, headers)).check()

    async def exchange(
        self, session: aiohttp.ClientSession, body: bytes, headers: Mapping[str, str] | None = None
    ) -> Reply:
        via = " through the proxy" if self._proxy else ""
        is_relayed = self._proxy and self._url.scheme == "http"
        sender = "the receiver or the proxy" if is_relayed else "the receiver"
        try:
            async with session.post(
                self._url,
                data=body,
                headers={"Content-Type": "application/json", **(headers or {})},
                timeout=self._timeout,
                ssl=self._trust or True,
                proxy=self._proxy,
                # A redirect would turn the POST into a GET, and lose the alert.
                allow_redirects=False,
            ) as reply:
                text = await reply.content.read(_MAX_BYTES_READ) if reply.status == 429 else b""
                return Reply(reply.status, reply.headers, text, sender)
        except TimeoutError:
            reason = f"no answer in {self._timeout.total:g} s{via}"
        except aiohttp.ClientHttpProxyError as error:
            reason = f"the proxy answered HTTP {error.status}"
        except aiohttp.ClientProxyConnectionError as error:
            reason = f"cannot reach the proxy: {explain_error(error)}"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            reason = f"cannot reach the receiver{via}: {explain_error(error)}"
        raise DeliveryError(reason)  # Raised here so that it has no chained error with the address.


def encoded(body: object) -> bytes:
    return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def seconds(value: object) -> float | None:
    """Parse the wait that a server asks for, or return None if it is not a valid one."""
    with suppress(ValueError):
        if 0 <= (wait := float(str(value))) < math.inf:
            return min(wait, _MAX_WAIT)
    return None


def _http_date(text: str) -> float | None:
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(text).timestamp()
    return None


def proxy_for(url: URL, setting: str | None) -> URL | None:
    """Choose the web proxy for a receiver.

    aiohttp's `trust_env` would also send the passwords in `~/.netrc`, and proxy cluster hosts.
    """
    if setting == "none":
        return None
    if setting:
        if proxy := _parse_proxy(setting):
            return proxy
        raise InputError('proxy must be an address such as http://HOST:PORT, or "none"')
    host = url.host or ""
    if _is_local(host) or proxy_bypass(f"{host}:{url.port}"):
        return None
    return _parse_proxy(getproxies().get(url.scheme, ""))


def _parse_proxy(text: str) -> URL | None:
    text = text if "://" in text else f"http://{text}"
    with suppress(ValueError):
        return URL(text) if parse_url(text) else None
    return None


def _is_local(host: str) -> bool:
    try:
        return any(ip_address(host) in ip_network(each) for each in _LOCAL)
    except ValueError:
        return "." not in host or host.endswith(".localhost")
