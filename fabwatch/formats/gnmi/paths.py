"""The gNMI paths that fabwatch knows, and the latest value of each on one switch."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, NamedTuple, Self

from pydantic import model_validator

from fabwatch.formats.gnmi.messages import Element, Notification, bare, joined, leaves, split_path
from fabwatch.model.catalogue import COUNTERS, FEC_BINS, GAUGES, SAI_PREFIX, lookup, sai_counters
from fabwatch.model.settings import Positive, Settings
from fabwatch.util.errors import ParseError

# What a leaf can hold besides the catalogue's values.
MODULE_WORDS = (
    "vendor",
    "part",
    "serial",
    "firmware",
    "made",
    "medium",
    "present",
    "laser_frequency",
)
PEER_WORDS = ("peer_name", "peer_chassis", "peer_port", "peer_description")
_WORDS = (
    "hostname",
    "type",
    "transceiver",
    "cage",
    "own_lanes",
    "parent",
    "assigned",
    "alias",
    "tx_wait_bytes",
)

CHANNEL = "logical channel "  # With its index, it names one as a component.

_PLACES = ("port", "component", "channel", "lane", "neighbour")
_OTHER_KEYS = r"(?:\[[^\]]*+\])*"
_CACHE_SIZE = 200_000
MAX_LEAVES = 500_000
_ALL_PORTS = "COUNTERS/Ethernet*/"  # SONiC answers under the wildcard that it was asked for.
_KEYLESS = "interfaces/interface/"


class PathRule(Settings):
    path: str  # With `{port}` or `{component}` in it.
    value: str  # What fabwatch calls the leaf.
    scale: Positive = 1  # Turns the leaf into that value's unit.

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if self.value not in (*COUNTERS, *GAUGES, *FEC_BINS, *MODULE_WORDS, *PEER_WORDS, *_WORDS):
            raise ValueError(f"unknown value {self.value!r}; expected one such as 'rx_errors'")
        places = re.findall(r"\{(\w*)\}", self.path)
        if len(set(places) & set(_PLACES)) < len(places):
            raise ValueError("a path may hold {" + "}, {".join(_PLACES) + "}, each once")
        if self.value != "hostname" and not set(places) & set(_PLACES[:3]):
            raise ValueError("the path needs {port} or {component}, as in interface[name={port}]")
        if "lane" in places and not lookup(f"{self.value}_lane0"):
            raise ValueError(f"{self.value} has no lanes; write * to add them up")
        try:
            split_path(self.path)
        except ParseError as error:
            raise ValueError(str(error)) from None
        return self


class LeafMapping(NamedTuple):
    value: str
    rank: int  # If several rules give one value, the lowest rank is used.
    scale: float
    port: str | None
    part: str | None  # A component, or a logical channel.
    lane: int | None
    neighbour: str | None
    is_ethernet: bool = False
    is_alias: bool = False  # `port` is the alias of a SONiC port.


class Subscription(NamedTuple):
    path: str
    origin: str
    elements: list[Element]
    slow: bool = False


class PathTable:
    def __init__(self, own: Sequence[PathRule] = ()) -> None:
        self._own = own
        lines = [*((x.path, x.value, x.scale) for x in own), *_built_in_lines()]
        parsed = [split_path(path)[1] for path, _, _ in lines]
        self._lines = [
            (re.compile("/".join(map(_element_pattern, elements))), value, scale)
            for elements, (_, value, scale) in zip(parsed, lines, strict=True)
        ]
        self._lines += [
            (re.compile(f"COUNTERS/(?P<port>.+)/{SAI_PREFIX}({'|'.join(names)})"), x.value, x.scale)
            for names, x in sai_counters()
        ]
        self.key_names = {bare(key) for each in parsed for _, keys in each for key in keys}
        self.meaning = lru_cache(_CACHE_SIZE)(self._meaning)

    def subscriptions(self, vendor: str | None, origin: str = "") -> list[Subscription]:
        """List the paths to subscribe to. `origin` is applied to the OpenConfig ones."""
        names = [vendor] if vendor else []
        if origin or vendor != "sonic":  # SONiC refuses OpenConfig's paths without an origin.
            names.insert(0, "openconfig")
        found = [
            Subscription(path, origin if name == "openconfig" else own, elements, slow)
            for name in names
            for key, slow in (("subscribe", False), ("subscribe_slowly", True))
            for path in _sections()[name].get(key, ())
            for own, elements in [split_path(path)]
        ]
        return [*found, *(_subscription(rule.path) for rule in self._own)]

    def _meaning(self, path: str) -> LeafMapping | None:
        is_alias, path = path.startswith(_ALL_PORTS), path.replace(_ALL_PORTS, "COUNTERS/")
        is_ethernet = "]/ethernet/" in path or SAI_PREFIX in path
        for rank, (pattern, value, scale) in enumerate(self._lines):
            if match := pattern.fullmatch(path):
                port, component, channel, lane, neighbour = map(match.groupdict().get, _PLACES)
                return LeafMapping(
                    value + match.groupdict().get("bin", ""),
                    rank,
                    scale,
                    port,
                    CHANNEL + channel if channel else component,
                    int(lane) if lane else None,
                    neighbour or ("only" if value in PEER_WORDS else None),
                    is_ethernet,
                    is_alias,
                )
        return None


def vendors() -> list[str]:
    return [name for name, x in _sections().items() if "subscribe" in x and name != "openconfig"]


@cache
def _sections() -> dict[str, Any]:
    return tomllib.loads((files(__package__) / "paths.toml").read_text(encoding="utf-8"))


def _built_in_lines() -> Iterator[tuple[str, str, float]]:
    for section in _sections().values():
        for start, lines in section["leaves"].items():
            for rest, meaning in lines.items():
                value, scale = (meaning, 1) if isinstance(meaning, str) else meaning
                yield joined(start.strip("/"), rest), value, scale


def _element_pattern(element: Element) -> str:
    name, keys = element
    wanted = (
        rf"(?={_OTHER_KEYS}?\[{re.escape(bare(key))}={_key_pattern(text)}\])"
        for key, text in keys.items()
    )
    # Where a port is a whole element, its name may still hold slashes.
    return _pattern(bare(name), r"[^\[\]]+?", r"[^/\[\]]*") + "".join(wanted) + _OTHER_KEYS


def _key_pattern(text: str) -> str:
    module = "" if "{" in text else r"(?:[\w-]+:)?"  # An identity may come with its module's name.
    return module + _pattern(text, r"[^\]]+", r"[^\]]*")


def _pattern(text: str, name: str, anything: str) -> str:
    known = {f"{{{place}}}": f"(?P<{place}>{name})" for place in _PLACES}
    known |= {"{lane}": "(?P<lane>[0-9]{1,2})", "{bin}": "(?P<bin>1[0-5]|[0-9])", "*": anything}
    return "".join(known.get(x) or re.escape(x) for x in re.split(r"(\{\w+\}|\*)", text))


def _subscription(path: str) -> Subscription:
    """Build a subscription for a rule's path, without its placeholders and wildcards."""
    origin, elements = split_path(path)
    asked: list[Element] = []
    for name, keys in elements:
        if not name or re.search(r"[{*]", name):
            break
        asked.append((name, {key: x for key, x in keys.items() if not re.search(r"[{*]", x)}))
    return Subscription(path, origin, asked)


class Leaf(NamedTuple):
    meaning: LeafMapping
    value: Any
    heard: float  # The arrival time. The switch's own timestamp can be days old if nothing changed.

    @property
    def text(self) -> str:
        return " ".join(str(self.value).replace("\0", " ").split()).strip('"')


class Leaves:
    def __init__(self, table: PathTable) -> None:
        self._table = table
        self._by_path: dict[str, Leaf] = {}

    def apply(self, notification: Notification, now: float) -> None:
        for gone in filter(None, notification.deletes):
            below = (f"{gone}/", f"{gone}[")
            for path in [x for x in self._by_path if x == gone or x.startswith(below)]:
                del self._by_path[path]
        for path, value in _with_keys(notification.updates):
            if isinstance(value, dict | list):
                for inner in leaves(path, value, self._table.key_names):
                    self._keep(*inner, now)
            elif value is not None:
                self._keep(path, value, now)

    def latest(self) -> list[Leaf]:
        return list(self._by_path.values())

    def _keep(self, path: str, value: Any, now: float) -> None:
        meaning = self._table.meaning(path)
        if meaning and (len(self._by_path) < MAX_LEAVES or path in self._by_path):
            self._by_path[path] = Leaf(meaning, value, now)


def is_counter(leaf: Leaf) -> bool:
    return leaf.meaning.value in COUNTERS or leaf.meaning.value in FEC_BINS


def best_text(found: list[Leaf], value: str) -> str:
    """Return the text of the best-ranked leaf that gives `value` and is not blank."""
    given = ((leaf.meaning.rank, leaf.text) for leaf in found if leaf.meaning.value == value)
    return min((each for each in given if each[1]), default=(0, ""))[1]


def _with_keys(updates: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Add the interface to the paths of a Ciena switch, which sends its name as a separate leaf."""
    if not (updates and updates[0][0].startswith(_KEYLESS)):
        return updates
    names = [str(value).strip('"') for path, value in updates if path.endswith("/name")]
    if len(names) != 1:
        return updates
    keyed = f"interfaces/interface[name={names[0]}]/"
    return [(path.replace(_KEYLESS, keyed, 1), value) for path, value in updates]
