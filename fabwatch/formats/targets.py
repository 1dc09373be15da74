"""Parses scrape targets, written as Slurm host lists: `gpu[01-64]:9100`."""

import re
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

from fabwatch.formats.hostlist import expand
from fabwatch.util.errors import ParseError
from fabwatch.util.hostnames import short_host

MAX_TARGETS = 100_000

_IPV6 = r"\[[0-9A-Fa-f]*:[0-9A-Fa-f:.]*\]"
_TARGET = re.compile(rf"(?:(https?)://)?({_IPV6}|[\w.-]{{1,253}})(?::([0-9]{{1,5}}))?(/\S*)?")


class Target(NamedTuple):
    host: str
    port: int
    scheme: str | None = None
    path: str | None = None

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def parse_targets(text: str, default_port: int) -> list[Target]:
    if "@" in text:  # Check this first, so that no other error can quote a password.
        raise ParseError("a target cannot hold a user name or a password")
    targets = []
    for item in [text.strip()] if re.search(_IPV6, text) else expand(text, MAX_TARGETS):
        match = _TARGET.fullmatch(item)
        port = int(match[3] or default_port) if match else 0
        if not match or not 0 < port < 65536:
            raise ParseError(f"expected HOST or HOST:PORT, got {item[:80]!r}")
        targets.append(Target(match[2], port, match[1], match[4]))
    return targets


def host_of(address: str) -> str:
    """Return the short host name in HOST:PORT."""
    match = _TARGET.fullmatch(address)
    host = match[2] if match else address
    return host.strip("[]") if ":" in host else short_host(host)


def _check(text: str) -> str:
    try:
        parse_targets(text, 1)
    except ParseError as error:
        raise ValueError(str(error)) from None
    return text


TargetList = Annotated[str, AfterValidator(_check)]
