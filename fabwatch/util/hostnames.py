"""Shortens host names, and selects nodes and ports by name."""

import re
from collections.abc import Iterable
from fnmatch import translate
from functools import lru_cache

_IP_ADDRESS = re.compile(r"[\d.]+(:\d+)?|[0-9a-fA-F:]*:[\d.]+")
_WILDCARD = re.compile(r"[*?\[]")
# A name that a scheduler's command cannot take for an option, a list or every host.
ONE_HOST = re.compile(r"(?!all$)\w[\w.-]*", re.ASCII | re.IGNORECASE)


def short_host(name: str) -> str:
    """Drop the domain from a host name. An IP address stays whole."""
    return name if _IP_ADDRESS.fullmatch(name) else name.partition(".")[0] or name


def same_host(one: str, other: str) -> bool:
    """Ignore case, and a domain that only one of the names has."""
    one, other = one.lower(), other.lower()
    return one == other or short_host(one) == other or one == short_host(other)


class NodeSelector:
    """Shell patterns for nodes, or for ports as NODE:PORT. Expand any host lists first."""

    def __init__(self, patterns: Iterable[str], *, ignore_case: bool = False) -> None:
        self._ignore_case = ignore_case
        self._patterns = set(map(str.lower, patterns) if ignore_case else patterns)
        self.literals = {x for x in self._patterns if not _WILDCARD.search(x)}
        wild = self._patterns - self.literals
        # A node's pattern is not tried on ports, or gpu*1 would match gpu02:mlx5_1.
        self._regex, self._port_regex = (
            re.compile("|".join(map(translate, each)) or "(?!)")
            for each in (wild, [x for x in wild if ":" in x])
        )
        self.has_ports = any(":" in pattern for pattern in self._patterns)

    def matches(self, name: str) -> bool:
        return self._fits(name, self._regex)

    def matches_port(self, node: str, port: str) -> bool:
        return self.matches(node) or (
            self.has_ports and self._fits(f"{node}:{port}", self._port_regex)
        )

    def _fits(self, name: str, regex: re.Pattern[str]) -> bool:
        name = name.lower() if self._ignore_case else name
        return name in self._patterns or bool(regex.match(name))


_cached_selector = lru_cache(256)(NodeSelector)


def matches_any(patterns: tuple[str, ...], *names: str) -> bool:
    """Whether any of the names matches any of the patterns, as `exclude` does: case counts."""
    return bool(patterns) and any(map(_cached_selector(patterns).matches, names))
