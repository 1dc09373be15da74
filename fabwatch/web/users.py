"""Users, their roles, and how a request proves whose it is: by a token, or through a proxy."""

import base64
import contextlib
import ipaddress
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import total_ordering
from typing import Self

from aiohttp import web
from pydantic import Field, IPvAnyNetwork, field_validator, model_validator

from fabwatch.model.actions import AUTOMATIC
from fabwatch.model.secret_settings import SecretFile, SecretSettings, SecretVariable
from fabwatch.util.errors import FabwatchError

SHARED = "token"  # The name of whoever holds the daemon's own token.
_SECRET_HEADER = "X-Fabwatch-Proxy-Secret"


class ForbiddenError(FabwatchError):
    """The request is refused, and a token is not what it lacks."""


@total_ordering
class Role(Enum):
    """Each role may do all that those before it may."""

    VIEWER = "viewer"
    OPERATOR = "operator"
    ADMIN = "admin"

    def __lt__(self, other: "Role") -> bool:
        return list(Role).index(self) < list(Role).index(other)


@dataclass(frozen=True, slots=True)
class User:
    name: str
    role: Role
    is_alone: bool = False  # It is the shared token, and the daemon has no named users.

    def author(self, by: str | None) -> str:
        """The shared token may give a name. The mark comes first, where no cut can remove it."""
        return f"{SHARED}:{by}" if by and self.name == SHARED else self.name

    def remark_author(self, by: str | None) -> str | None:
        """Like `author`, but with no named users to be mistaken for, `by` stays as it is given."""
        return by if self.is_alone and not is_reserved(by or "") else self.author(by)


def is_reserved(name: str) -> bool:
    return name.partition(":")[0].strip().casefold() in (AUTOMATIC, SHARED)


class UserSettings(SecretSettings):
    name: str = Field(max_length=200)  # The name in the event log, and in the proxy's header.
    role: Role  # What they may do.
    token_file: SecretFile | None = None  # Holds their token. With none, they use the proxy.
    token_env: SecretVariable | None = None  # Or a variable that holds it.

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not _is_name(name):
            raise ValueError(f"expected one line of text, other than {AUTOMATIC} and {SHARED}")
        return name


class ProxySettings(SecretSettings):
    addresses: tuple[IPvAnyNetwork, ...]  # The addresses or networks that the proxy connects from.
    secret_file: SecretFile | None = None  # Holds a secret that the proxy adds to each request.
    secret_env: SecretVariable | None = None  # Or a variable that holds it.
    # The header that has the user's name.
    user_header: str = Field(default="X-Forwarded-User", pattern="^[A-Za-z0-9_-]+$")
    default_role: Role | None = None  # The role of a user who is not listed. By default, none.

    @model_validator(mode="after")
    def _check_proof(self) -> Self:
        # An address alone would let every process on the proxy's host claim any name.
        if not (self.addresses and self._keys_given("secret")):
            raise ValueError("give the proxy's addresses, and one of secret_file and secret_env")
        return self


@dataclass(frozen=True)
class Proxy:
    """A reverse proxy that signs people in, and names them in a header."""

    settings: ProxySettings
    secret: str | None = field(repr=False)  # None if it could not be read.
    roles: Mapping[str, Role]

    def identify(self, request: web.Request) -> User | None:
        """Return None if the request names no user. Refuse it if the name cannot be trusted."""
        header = self.settings.user_header
        if not (names := request.headers.getall(header, [])):
            return None
        peer = ipaddress.ip_address(request.remote or "::")
        if not any(peer in network for network in self.settings.addresses):
            raise ForbiddenError(f"{header} came from {peer}, which is not a proxy's address")
        if not (self.secret and is_same(_proxy_secret(request), self.secret)):
            raise ForbiddenError(f"{header} came without the proxy's secret")
        # A proxy that appends to the client's header leaves two of them, or joins them by a comma.
        name = names[0]
        if len(names) > 1 or not (name in self.roles or (_is_name(name) and "," not in name)):
            raise ForbiddenError(
                f"{header} must hold one name, other than {AUTOMATIC} and {SHARED}"
            )
        if not (role := self.roles.get(name, self.settings.default_role)):
            raise ForbiddenError(f"{name} has no role; an admin can add them as an [[access.user]]")
        if request.method not in ("GET", "HEAD") and _may_be_forged(request):
            raise ForbiddenError(
                "through the proxy, a write needs `Content-Type: application/json`, and may not"
                " come from another site's page"
            )
        return User(name, role)


def is_same(given: str, secret: str) -> bool:
    """Compare in constant time."""
    return secrets.compare_digest(given.encode(errors="backslashreplace"), secret.encode())


def credentials(request: web.Request, scheme: str) -> str:
    given, _, text = request.headers.get("Authorization", "").partition(" ")
    return text.strip() if given.lower() == scheme else ""


def _is_name(name: str) -> bool:
    return name.isprintable() and name == name.strip() != "" and not is_reserved(name)


def _proxy_secret(request: web.Request) -> str:
    """oauth2-proxy's flags cannot add a header, but they can add a password."""
    password = ""
    with contextlib.suppress(ValueError):
        password = base64.b64decode(credentials(request, "basic")).decode().partition(":")[2]
    return request.headers.get(_SECRET_HEADER, password)


def _may_be_forged(request: web.Request) -> bool:
    """A browser sends the proxy's cookie with a request from any page, even another site's.

    Such a page can send JSON or DELETE only with CORS, which the daemon never grants. In case the
    proxy does, the browser's own word on the request's origin is checked too.
    """
    is_simple = request.method == "POST" and request.content_type != "application/json"
    return is_simple or request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin"
