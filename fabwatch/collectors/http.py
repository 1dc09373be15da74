"""The HTTP client that sources and actuators share. No error quotes an address or a token."""

import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Annotated, NamedTuple, TypedDict, Unpack

import aiohttp
from pydantic import AfterValidator

from fabwatch.collectors.answer_budget import ANSWERS
from fabwatch.util.errors import InputError, SourceError
from fabwatch.util.net import explain_error, explain_status, parse_url, tls_context

MAX_BYTES = 1 << 30
_MAX_ERROR_BYTES = 1 << 20


def _check_url(text: str) -> str:
    if not parse_url(text):
        raise ValueError("expected an address that starts with http:// or https://")
    return text


HttpUrl = Annotated[str, AfterValidator(_check_url)]


class Route(NamedTuple):
    """How one request reaches its server, where that is not the same for every request."""

    tls: ssl.SSLContext | None = None
    server_name: str | None = None  # The name in its certificate, if not that of the address.
    proxy: str | None = None


_DIRECT = Route()


class _Options(TypedDict, total=False):
    params: Mapping[str, str]
    token: str | None  # It is sent as a bearer token.
    headers: Mapping[str, str]
    route: Route


class StatusError(SourceError):
    """The server answered with a status other than success."""

    def __init__(self, server: str, status: int, body: bytes) -> None:
        super().__init__(explain_status(server, status))
        self.status, self.body = status, body


class HttpClient:
    """A client that keeps its connections between sweeps. Errors call the other end `server`."""

    def __init__(
        self,
        server: str,
        timeout: float,
        *,
        max_bytes: int = MAX_BYTES,
        ca_file: Path | None = None,
        socket: Path | None = None,
    ) -> None:
        self._server, self._timeout, self._max_bytes = server, timeout, max_bytes
        self._ca_file, self._socket = ca_file, socket
        self._session: aiohttp.ClientSession | None = None

    async def get(self, url: str, **options: Unpack[_Options]) -> bytes:
        """Return the decompressed body."""
        async with self.hold(self.stream(url, **options)) as body:
            return body

    async def send(
        self, method: str, url: str, document: object, **options: Unpack[_Options]
    ) -> bytes:
        """Send a document as JSON, and return the reply's body. `headers` may set another type."""
        async with self.hold(self.stream(url, write=(method, document), **options)) as body:
            return body

    @asynccontextmanager
    async def hold(self, pieces: AsyncGenerator[bytes, None]) -> AsyncIterator[bytes]:
        """Read a whole `stream`. The body counts against the memory budget inside the block."""
        with ANSWERS.hold() as answer:
            async with aclosing(pieces):
                async for piece in pieces:
                    answer.add(piece)
            yield answer.body()

    async def stream(
        self,
        url: str,
        *,
        params: Mapping[str, str] | None = None,
        token: str | None = None,
        headers: Mapping[str, str] | None = None,
        route: Route = _DIRECT,
        write: tuple[str, object] | None = None,
    ) -> AsyncGenerator[bytes, None]:
        """Yield the body in pieces as it arrives. Close the generator if you stop early."""
        self._session = self._session or self._open()
        sent = {**(headers or {}), **({"Authorization": f"Bearer {token}"} if token else {})}
        method, document = write or ("GET", None)
        error_body, size = [], 0
        try:
            # A redirect could carry the token, or a write, to another server.
            async with self._session.request(
                method,
                url,
                json=document,
                params=params,
                headers=sent,
                allow_redirects=False,
                ssl=route.tls or True,
                server_hostname=route.server_name,
                proxy=route.proxy,
            ) as reply:
                async for piece in reply.content.iter_any():
                    size += len(piece)
                    if size > self._max_bytes:
                        raise SourceError(
                            f"{self._server} sent more than {self._max_bytes:,} bytes"
                        )
                    if reply.status < 300:
                        yield piece
                    else:
                        error_body.append(piece)
                        if size > _MAX_ERROR_BYTES:
                            break
        except TimeoutError:
            raise SourceError(f"no answer from {self._server} in {self._timeout:g} s") from None
        except (aiohttp.ClientError, ValueError) as error:
            keys = "ca_file, or the kubeconfig's certificate-authority" if route.tls else "ca_file"
            reason = explain_error(error, f"check {keys}")
            verb = "write to" if write else "read from"
            raise SourceError(f"cannot {verb} {self._server}: {reason}") from None
        if reply.status >= 300:
            raise StatusError(self._server, reply.status, b"".join(error_body))

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    def _open(self) -> aiohttp.ClientSession:
        try:
            trusted = tls_context(self._ca_file) if self._ca_file else True
        except InputError as error:
            raise SourceError(str(error)) from None
        connector = (
            aiohttp.UnixConnector(str(self._socket))
            if self._socket
            else aiohttp.TCPConnector(ssl=trusted)
        )
        return aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(total=self._timeout)
        )
