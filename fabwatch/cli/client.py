"""The API's client. It uses only the standard library, so that `check` starts quickly."""

import http.client
import json
import os
import ssl
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

from fabwatch.model.address import DEFAULT_ADDRESS
from fabwatch.store.folder import SYSTEM, TOKEN, default_folder, listens_at
from fabwatch.util.errors import FabwatchError, InputError, NotFoundError
from fabwatch.util.net import explain_error, parse_url
from fabwatch.util.secret import clean_secret, read_secret_file

URL_HELP = f"The daemon's address. Default: $FABWATCH_URL, or http://{DEFAULT_ADDRESS}."
TOKEN_FILE_HELP = (
    "A file with the daemon's token. Default: $FABWATCH_TOKEN_FILE, $FABWATCH_TOKEN, or the"
    " one in the default state folder."
)
_PARQUET = "PAR1"  # A whole file begins and ends with this.
_ERRORS = {400: InputError, 404: NotFoundError}


class NoAnswerError(FabwatchError):
    """A request was sent, and the daemon's answer did not come. It may have been carried out."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


class _Token(NamedTuple):
    text: str
    origin: str


class Client:
    """Calls a daemon directly. A site's web proxy is for the internet, so it is ignored."""

    def __init__(
        self, url: str | None, timeout: float = 60, token_file: Path | None = None
    ) -> None:
        url = url or os.environ.get("FABWATCH_URL") or str(DEFAULT_ADDRESS)
        url, _, fragment = url.partition("#")  # An address from the demo or an alert has one.
        self._token = _given_token(token_file, fragment)
        self._needs_local_token = False
        self._url, self._timeout = (url if "://" in url else f"http://{url}").rstrip("/"), timeout
        if not (parts := parse_url(self._url)):
            raise InputError("--url must be http://HOST:PORT or https://HOST:PORT")
        self._parts, self._address = parts, (parts.hostname or "", parts.port)

    def get(self, route: str, field: str, query: Iterable[tuple[str, object]] = ()) -> Any:
        """Fetch a route. A response that lacks `field` is not from a fabwatch daemon."""
        return self._call("GET", f"{route}?{urlencode(list(query), errors='replace')}", field)

    def send(self, method: str, route: str, content: Mapping[str, Any], field: str = "id") -> Any:
        return self._call(method, route, field, json.dumps(content))

    def parquet(self, route: str, query: Iterable[tuple[str, object]]) -> bytes:
        return bytes(self._call("GET", f"{route}?{urlencode(list(query))}", _PARQUET))

    def _call(self, method: str, route: str, field: str, content: str | None = None) -> Any:
        status, body = self._request(method, route, content)
        if status == 401 and not self._token:
            self._needs_local_token = True
            status, body = self._request(method, route, content)
        if status == 401:
            why = f"refused the token in {self._token.origin}" if self._token else "needs its token"
            raise FabwatchError(
                f"{self._url} {why}: give the file `token` in its state folder as --token-file or"
                " FABWATCH_TOKEN_FILE, or set FABWATCH_TOKEN as the demo prints it"
            )
        if field == _PARQUET and status == 200 and body[:4] == body[-4:] == field.encode():
            return body
        try:
            answer = json.loads(body)
        except (ValueError, RecursionError):
            answer = None
        if isinstance(answer, dict) and status in (200, 201, 409) and field in answer:
            return answer
        if isinstance(answer, dict) and status >= 400 and "error" in answer:
            raise _ERRORS.get(status, FabwatchError)(str(answer["error"]))
        message = f"{self._url} is not a fabwatch daemon; give its address with --url"
        if status == 500:
            message = f"{self._url} failed with HTTP status 500; its log says why"
        if not 0 < status < 500:  # The answer was cut short, or is a proxy's.
            raise NoAnswerError(message, f"HTTP status {status}" if status else "it was cut short")
        raise FabwatchError(message)

    def every(self, name: str) -> list[Any]:
        return list(self.whole(name)[name])

    def whole(self, name: str, *query: tuple[str, object], route: str = "") -> Any:
        """Fetch every page of a list, and join them into one page."""
        items, offset = [], 0
        while offset is not None:
            page = self.get(route or name, "next_offset", [*query, ("offset", offset)])
            items += page[name]
            offset = page["next_offset"]
        return page | {name: items}

    def _request(self, method: str, route: str, content: str | None) -> tuple[int, bytes]:
        secure = self._parts.scheme == "https"
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        has_connected = False
        try:
            with closing(kind(*self._address, timeout=self._timeout)) as connection:
                connection.connect()
                has_connected = True
                if self._needs_local_token:  # Each connection may reach another program.
                    self._token = _local_token(*connection.sock.getpeername()[:2])
                headers = {"Authorization": f"Bearer {self._token.text}"} if self._token else {}
                connection.request(method, f"{self._parts.path}/api/v1/{route}", content, headers)
                reply = connection.getresponse()
                return reply.status, reply.read()
        except OSError as error:
            message = f"cannot ask {self._url}: {self._advice(error)}"
            if has_connected:
                raise NoAnswerError(message, error.strerror or str(error)) from None
            raise FabwatchError(message) from None
        except (ValueError, http.client.HTTPException):
            return 0, b""

    def _advice(self, error: OSError) -> str:
        if isinstance(error, ssl.SSLError):
            return explain_error(
                error,
                trust_hint="use a name that is in it, and set SSL_CERT_FILE for a private CA",
                tls_hint="unless its config has a tls_cert, use http://",
            )
        if isinstance(error, TimeoutError):
            return f"no answer in {self._timeout:g} s; check its address, and that it is running"
        if isinstance(error, ConnectionResetError) and self._parts.scheme == "http":
            return "it closed the connection; if its config has a tls_cert, use https://"
        return (
            f"{explain_error(error)}; start the daemon with `fabwatch run`, or give its address"
            " with --url"
        )


def _given_token(file: Path | None, fragment: str) -> _Token | None:
    """Find the token that the user gave. The command line overrides the environment."""
    if file:
        return _read(file)
    if fragment.startswith("token="):
        return _checked(fragment.removeprefix("token="), "its address")
    if name := os.environ.get("FABWATCH_TOKEN_FILE"):
        return _read(Path(name))
    return _checked(os.environ.get("FABWATCH_TOKEN", ""), "$FABWATCH_TOKEN")


def _local_token(ip: str, port: int) -> _Token | None:
    """Read a default state folder's token, but only for the daemon that owns that folder."""
    for folder in (default_folder(), SYSTEM):
        if os.access(folder / TOKEN, os.R_OK) and listens_at(folder, ip, port):
            return _read(folder / TOKEN)
    return None


def _read(path: Path) -> _Token | None:
    return _checked(read_secret_file(path, f"the token in {path}"), str(path))


def _checked(text: str, origin: str) -> _Token | None:
    text = clean_secret(text, f"the token in {origin}")
    return _Token(text, origin) if text else None
