"""How clients reach the daemon: its URL, TLS, and the token that guards reads and writes."""

import contextlib
import ipaddress
import logging
import os
import secrets
import socket
import ssl
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from aiohttp import web
from pydantic import model_validator

from fabwatch.model.address import Address
from fabwatch.model.secret_settings import SecretFile, SecretSettings, SecretVariable
from fabwatch.model.settings import ConfigPath
from fabwatch.store.folder import TOKEN
from fabwatch.util.errors import InputError
from fabwatch.util.secret import read_secret_file, safe_path
from fabwatch.web.users import SHARED, Role, User

_PROBES = ("/healthz", "/readyz")

log = logging.getLogger(__name__)


class AccessSettings(SecretSettings):
    token_file: SecretFile | None = None  # Holds the token. By default, one is made in `state_dir`.
    token_env: SecretVariable | None = None  # Or a variable that holds it.
    open_reads: bool = False  # Reads need no token, beyond loopback too.
    protect_metrics: bool = False  # `/metrics` and the probes need the token.
    tls_cert: ConfigPath | None = None  # A PEM certificate, to serve HTTPS.
    tls_key: ConfigPath | None = None  # Its unencrypted key, if that is in another file.

    @model_validator(mode="after")
    def _check_tls_key(self) -> Self:
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key needs tls_cert")
        return self


class Access:
    def __init__(self, settings: AccessSettings, listen: Address, folder: Path) -> None:
        self._settings = settings
        self.guards_reads = not (settings.open_reads or is_loopback(listen.host))
        self.external_url: str | None = None  # The config's, which a reload may change.
        self.token, self.origin = _token(settings, folder)
        self.tls = _tls(settings.tls_cert, settings.tls_key) if settings.tls_cert else None

    def allows(self, request: web.Request) -> bool:
        """Whether a request has a user, or needs none. Its route checks the user's role."""
        if self.identify(request):
            return True
        return request.method in ("GET", "HEAD") and not self._guards(request)

    def identify(self, request: web.Request) -> User | None:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        matches = secrets.compare_digest(
            given.strip().encode(errors="replace"), self.token.encode()
        )
        return User(SHARED, Role.ADMIN, True) if matches and scheme.lower() == "bearer" else None

    def is_other_host(self, request: web.Request) -> bool:
        """Whether a request to a daemon on loopback names a host other than this one.

        Any web page can point its own name at loopback (DNS rebinding), and then read the answers.
        """
        if self.guards_reads or self._settings.open_reads or "Host" not in request.headers:
            return False
        try:
            host = (urlsplit(f"//{request.headers['Host']}").hostname or "").removesuffix(".")
        except ValueError:
            return True
        with contextlib.suppress(ValueError):
            ipaddress.ip_address(host)
            return False
        own = "localhost", socket.gethostname().lower(), urlsplit(self.external_url or "").hostname
        return host not in own and not host.endswith(".localhost")

    def _guards(self, request: web.Request) -> bool:
        if request.path in _PROBES:
            return self._settings.protect_metrics
        if request.path.startswith("/static/"):
            return False
        is_metrics = request.path == "/metrics"
        guarded = self._settings.protect_metrics if is_metrics else self.guards_reads
        return guarded or self.is_other_host(request)


def check_access(settings: AccessSettings) -> None:
    """Raise InputError for a token or certificate that cannot be read. Generate nothing."""
    settings.secret("token").read()
    if settings.tls_cert:
        _tls(settings.tls_cert, settings.tls_key)


def page_url(external_url: str | None, listen: Address, tls: bool) -> str:
    """Return the page's base URL, for the links in alerts."""
    if listen.host in ("0.0.0.0", "::"):
        listen = listen._replace(host=socket.gethostname())
    return (external_url or f"{'https' if tls else 'http'}://{listen}").rstrip("/")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _token(settings: AccessSettings, folder: Path) -> tuple[str, str]:
    """Return the token and where it is kept. Generate one if none is configured or stored."""
    secret = settings.secret("token")
    if token := secret.read():
        return token, str(secret.file or secret.origin)
    path = folder / TOKEN
    token = read_secret_file(path, f"the token in {path}") if os.path.lexists(path) else ""
    return token or _generate(path), str(path)


def _generate(path: Path) -> str:
    token = secrets.token_urlsafe(24)
    try:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            file.write(f"{token}\n")
    except OSError as error:
        log.error(
            "cannot write %s: %s. No one can use the token until it can", path, error.strerror
        )
        with contextlib.suppress(OSError):
            path.unlink()
    return token


def _tls(certificate: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    for name, path in (("tls_cert", certificate), ("tls_key", key or certificate)):
        try:
            path.open("rb").close()  # OpenSSL does not say which of the two it could not read.
        except OSError as error:
            raise InputError(f"{name} {safe_path(path)}: {error.strerror}") from None
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError:
        raise InputError(
            f"tls_cert {certificate}: expected a PEM certificate, with its unencrypted key in"
            f" {key or 'the same file, or in tls_key'}"
        ) from None
    return context
