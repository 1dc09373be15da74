"""GET over HTTP, for every source that needs it. No error holds an address or a token."""

import os
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Annotated

import aiohttp
from pydantic import AfterValidator
from yarl import URL

from fabwatch.collectors.budget import ANSWERS
from fabwatch.util.errors import SourceError
from fabwatch_exporters.receivers.secret import file_text, variable_text

MAX_BYTES = 1 << 30
_MAX_REFUSAL_BYTES = 1 << 20
_HINTS = {401: ": check the token", 403: ": check what the token may read"}


def _check_url(text: str) -> str:
    try:
        url = URL(text)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("expected an address that starts with http:// or https://")
    return text


HttpUrl = Annotated[str, AfterValidator(_check_url)]


class StatusError(SourceError):
    """The server answered, with anything but success."""

    def __init__(self, server: str, status: int, body: bytes) -> None:
        super().__init__(f"{server} answered HTTP {status}{_HINTS.get(status, '')}")
        self.status, self.body = status, body


def read_token(file: Path | None, variable: str | None = None, what: str = "token") -> str | None:
    """Call it for each sweep, since tokens are rotated under a running daemon."""
    if file:
        try:
            token, origin = file.read_text("utf-8-sig", "replace").strip(), str(file)
        except OSError as error:
            raise SourceError(
                f"cannot read the {what} in {file_text(file)}: {error.strerror}"
            ) from None
    elif variable:
        key = "m_key_env" if what == "key" else f"{what}_env"
        token, origin = os.environ.get(variable, "").strip(), variable_text(variable, key)
    else:
        return None
    if not (token and token.isascii() and token.isprintable()):
        raise SourceError(f"{origin} must hold a {what}, on one line")
    return token


class HttpClient:
    """Keeps its connections between sweeps. `server` is what errors call the other end."""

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

    async def get(
        self,
        url: str,
        *,
        params: Mapping[str, str] | None = None,
        token: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> bytes:
        """The body, unzipped. `token` is sent as a bearer token."""
        async with self.hold(self.stream(url, params=params, token=token, headers=headers)) as body:
            return body

    @asynccontextmanager
    async def hold(self, pieces: AsyncGenerator[bytes, None]) -> AsyncIterator[bytes]:
        """The whole of a `stream`, which counts against all sources' budget within the block."""
        with ANSWERS.hold() as answer:
            async with aclosing(pieces):
                async for piece in pieces:
                    answer.add(piece)
            yield answer.take()

    async def stream(
        self,
        url: str,
        *,
        params: Mapping[str, str] | None = None,
        token: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncGenerator[bytes, None]:
        """The same as it arrives, for a body too large to hold. Close it if you stop early."""
        self._session = self._session or self._open()
        sent = {**(headers or {}), **({"Authorization": f"Bearer {token}"} if token else {})}
        refusal, size = [], 0
        try:
            # A redirect could carry the token to another server.
            async with self._session.get(
                url, params=params, headers=sent, allow_redirects=False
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
                        refusal.append(piece)
                        if size > _MAX_REFUSAL_BYTES:
                            break
        except TimeoutError:
            raise SourceError(f"no answer from {self._server} in {self._timeout:g} s") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise SourceError(f"cannot read from {self._server}: {_reason(error)}") from None
        if reply.status >= 300:
            raise StatusError(self._server, reply.status, b"".join(refusal))

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    def _open(self) -> aiohttp.ClientSession:
        try:
            trusted = ssl.create_default_context(cafile=self._ca_file) if self._ca_file else True
        except OSError as error:
            raise SourceError(f"cannot load {self._ca_file}: {error.strerror}") from None
        connector = (
            aiohttp.UnixConnector(str(self._socket))
            if self._socket
            else aiohttp.TCPConnector(ssl=trusted)
        )
        return aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(total=self._timeout)
        )


def _reason(error: Exception) -> str:
    """aiohttp's own texts can quote the address, and that may hold a password."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted; check ca_file"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else "its name does not resolve"
    return type(error).__name__
