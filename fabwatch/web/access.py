"""How clients reach the daemon: its URL, TLS, and the tokens that guard reads and writes."""

import contextlib
import ipaddress
import logging
import os
import secrets
import socket
import ssl
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from aiohttp import web
from pydantic import model_validator

from fabwatch.formats.settings_file import parse_toml, validate
from fabwatch.model.address import Address
from fabwatch.model.secret_settings import SecretFile, SecretSettings, SecretVariable
from fabwatch.model.settings import ConfigPath, Settings
from fabwatch.runtime.files import naming, read_text
from fabwatch.store.folder import TOKEN
from fabwatch.util.errors import InputError
from fabwatch.util.secret import read_secret_file, safe_path
from fabwatch.web.users import (
    SHARED,
    Proxy,
    ProxySettings,
    Role,
    User,
    UserSettings,
    credentials,
    is_same,
)

_PROBES = ("/healthz", "/readyz")
_NEED_A_RESTART = ("open_reads", "protect_metrics", "tls_cert", "tls_key")
_PROXY = ""  # The owner of the proxy's secret. No user has this name.

log = logging.getLogger(__name__)


class AccessSettings(SecretSettings):
    token_file: SecretFile | None = None  # Holds the token. By default, one is made in `state_dir`.
    token_env: SecretVariable | None = None  # Or a variable that holds it.
    open_reads: bool = False  # Reads need no token, beyond loopback too.
    protect_metrics: bool = False  # `/metrics` and the probes need the token.
    tls_cert: ConfigPath | None = None  # A PEM certificate, to serve HTTPS.
    tls_key: ConfigPath | None = None  # Its unencrypted key, if that is in another file.
    user: tuple[UserSettings, ...] = ()  # A person or a program, with a role.
    proxy: ProxySettings | None = None  # A reverse proxy that signs people in.

    @model_validator(mode="after")
    def _check_tls_key(self) -> Self:
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key needs tls_cert")
        return self

    @model_validator(mode="after")
    def _check_users(self) -> Self:
        names = Counter(user.name.casefold() for user in self.user)
        for user in self.user:
            if names[user.name.casefold()] > 1:
                raise ValueError(f"two users are named {user.name}")
        return self


class _AccessSection(Settings, extra="ignore"):
    access: AccessSettings = AccessSettings()


class Access:
    _settings: AccessSettings

    def __init__(self, settings: AccessSettings, listen: Address, folder: Path) -> None:
        self._folder = folder
        self.guards_reads = not (settings.open_reads or is_loopback(listen.host))
        self._checks_host = is_loopback(listen.host) and not settings.open_reads
        self.external_url: str | None = None  # The config's, which a reload may change.
        if problems := self._load(settings):
            raise InputError(problems[0])
        self.tls = _tls(settings.tls_cert, settings.tls_key) if settings.tls_cert else None

    def allows(self, request: web.Request) -> bool:
        """Whether a request has a user, or needs none. Its route checks the user's role."""
        if self.identify(request):
            return True
        return request.method in ("GET", "HEAD") and not self._guards(request)

    def identify(self, request: web.Request) -> User | None:
        """Return the user whom a token or else the proxy names. It may raise ForbiddenError."""
        given = credentials(request, "bearer")
        if found := [user for token, user in self._users.items() if is_same(given, token)]:
            return found[0]
        return self._proxy.identify(request) if self._proxy else None

    def reload(self, config_file: Path | None) -> None:
        """Reread the users and tokens. A fault elsewhere in the config delays no revocation."""
        settings = self._settings
        try:
            if config_file:
                with naming(config_file):
                    data = parse_toml(read_text(config_file))
                    settings = validate(_AccessSection, data, config_file.parent).access
        except InputError as error:
            log.error(
                "Keeping the old users and roles: %s. To revoke a token now, delete its file and"
                " reload again",
                error,
            )
        old = {name: getattr(self._settings, name) for name in _NEED_A_RESTART}
        if changed := [f"access.{x}" for x, value in old.items() if getattr(settings, x) != value]:
            log.warning("A change to %s takes effect only at a restart", " and ".join(changed))
        for problem in self._load(settings.model_copy(update=old)):
            log.error("Revoked until the next reload: %s", problem)
        log.info(
            "Reread the tokens. Users: %s", ", ".join(x.name for x in self._settings.user) or "none"
        )

    def _load(self, settings: AccessSettings) -> list[str]:
        """Use these settings, without the secrets that are at fault. Return the faults."""
        found, problems = _read_secrets(settings, self._folder)
        roles, secret = {x.name: x.role for x in settings.user}, settings.secret("token")
        users = {name: User(name, role) for name, role in roles.items()}
        users[SHARED] = User(SHARED, Role.ADMIN, is_alone=not (roles or settings.proxy))
        self._users = {found[name]: user for name, user in users.items() if name in found}
        self._proxy = settings.proxy and Proxy(settings.proxy, found.get(_PROXY), roles)
        # Behind a proxy, loopback is no longer private. Only a restart opens the reads again.
        self.guards_reads |= bool(settings.proxy) and not settings.open_reads
        self._settings, self.token = settings, found.get(SHARED)
        self.origin = str(
            secret.file or (secret.origin if secret.variable else self._folder / TOKEN)
        )
        return problems

    def is_other_host(self, request: web.Request) -> bool:
        """Whether a request to a daemon on loopback names a host other than this one.

        Any web page can point its own name at loopback (DNS rebinding), and then read the answers.
        """
        if not self._checks_host or "Host" not in request.headers:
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
    if problems := _read_secrets(settings, None)[1]:
        raise InputError("; ".join(problems))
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


def _read_secrets(
    settings: AccessSettings, folder: Path | None
) -> tuple[dict[str, str], list[str]]:
    """Return the usable secrets by their owners' names, and what is wrong with the others."""
    readers: dict[str, Callable[[], str | None]] = {
        SHARED: lambda: settings.secret("token").read() or (_own_token(folder) if folder else None)
    }
    readers |= {user.name: user.secret("token").read for user in settings.user}
    readers |= {_PROXY: settings.proxy.secret("secret").read} if settings.proxy else {}
    owners, problems = defaultdict[str, list[str]](list), []
    for name, read in readers.items():
        try:
            if secret := read():
                owners[secret].append(name)
        except InputError as error:
            problems.append(str(error) if name == SHARED else f"{_label(name)}: {error}")
    shared = (" and ".join(map(_label, names)) for names in owners.values() if len(names) > 1)
    problems += (f"{names} have the same token; give each its own" for names in shared)
    return {names[0]: secret for secret, names in owners.items() if len(names) == 1}, problems


def _label(owner: str) -> str:
    return {SHARED: "the daemon", _PROXY: "the proxy"}.get(owner, f"user {owner}")


def _own_token(folder: Path) -> str:
    """Return the token in the state folder. Generate one if there is none."""
    path = folder / TOKEN
    token = read_secret_file(path, f"the token in {path}") if os.path.lexists(path) else ""
    return token or _generate(path)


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
