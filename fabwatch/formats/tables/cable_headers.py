"""The headers that inventories and spreadsheets give a cable list, and a site's own."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Literal, Self, get_args

from pydantic import Field

from fabwatch.formats.tables.containers.part import Aliased
from fabwatch.model.catalogue import normalize_name
from fabwatch.model.settings import Settings
from fabwatch.util.errors import ParseError

_Column = Literal[
    "node_a", "port_a", "node_b", "port_b",
    "role_a", "role_b", "speed_gbps", "tier", "medium", "cable", "rack_a", "rack_b", "start", "end",
    "vendor", "part", "serial", "length", "length_unit", "installed",
]  # fmt: skip
COLUMNS: tuple[str, ...] = get_args(_Column)
REQUIRED, FACTS = COLUMNS[:4], COLUMNS[-6:]

_SIDES = {
    "a": "a aside sidea aend enda source src from start local near terminationa",
    "b": "b bside sideb bend endb z zside sidez zend endz destination dest dst to target remote"
    " end far peer terminationb",
}
# Each goes before or after a side, as in `Source Device` and `Device A`.
_OF_A_SIDE = {
    "node": "node nodename device devicename host hostname switch switchname parent name",
    "port": "port portname portnumber interface interfacename intf hcaport termination",
    "role": "role devicerole type nodetype",
    "rack": "rack rackname cabinet",
}
_LENGTHS = ("", "m", "meters", "metres", "cm", "ft", "feet", "inm", "inft")
# Each may follow `Cable`.
_OF_THE_CABLE = {
    "speed_gbps": "speed speedgbps speedgbs linkspeed rate datarate bandwidth",
    "medium": "medium media mediatype",
    "cable": "label labelid",
    "vendor": "vendor manufacturer mfr make",
    "part": "part partnumber partno pn mpn sku",
    "serial": "serial serialnumber serialno sn",
    "length": " ".join(f"length{unit}" for unit in _LENGTHS),
    "length_unit": "lengthunit lengthunits",
    "installed": "installed installdate installationdate dateinstalled installeddate installedon"
    " installedat",
}
_OTHERS = {
    "node_a": "fieldsstartdevice",  # UFM's NDT files have `#Fields:` before it.
    "port_a": "sideaname terminationaname",  # NetBox's and Nautobot's.
    "port_b": "sidebname terminationbname",
    "cable": "cableid cablenumber cableno cablename",
    "medium": "cabletype",
    "part": "cablemodel",
}
# These may mean something else, so they count only if no other header has the column.
_LAST_RESORTS = {
    "node_a": "sidea aside aend source from",
    "node_b": "sideb bside bend zside zend destination to switch switchname",
    "port_b": "switchport",
    "medium": "type",
    "length_unit": "unit units",
}
# So do these, and only in a header that has the far end, as in `Device, Port, Peer Device, ...`.
_NEAR_END = {
    "node_a": "node device host hostname server switch",
    "port_a": "port interface hostport serverport switchport nic hca",
}
_MAPPED, _OWN, _USUAL, _LAST = range(4)  # A header's rank. The lowest is read.


class CableList(Settings):
    # The header that each column has in the file, as in `node_a = "Von"`. `""` skips a column.
    columns: dict[_Column, str] = Field(default_factory=dict)
    # For a column, the site's words and what they mean, as in `medium.Kupfer = "copper"`.
    words: dict[_Column, dict[str, str]] = Field(default_factory=dict)
    day_first: bool | None = None  # Whether 01/02/2026 is in February. By default the column shows.
    length_unit: Literal["m", "cm", "ft", "in"] | None = None  # Of a length that has none.


def _by_header(columns: Mapping[str, str]) -> dict[str, str]:
    return {header: column for column, headers in columns.items() for header in headers.split()}


def _usual() -> Iterator[tuple[str, str]]:
    for (side, sides), (noun, name) in product(_SIDES.items(), _by_header(_OF_A_SIDE).items()):
        for word in sides.split():
            yield from dict.fromkeys((word + noun, noun + word), f"{name}_{side}").items()
        yield noun + str(1 + "ab".index(side)), f"{name}_{side}"
    for header, column in _by_header(_OF_THE_CABLE).items():
        yield from dict.fromkeys((header, f"cable{header}"), column).items()
    yield from _by_header(_OTHERS).items()


_MEANINGS = (
    {header: (_USUAL, column) for header, column in _usual()}
    | {header: (_LAST, column) for header, column in _by_header(_LAST_RESORTS).items()}
    # A fact's own name has no rank over the others, since `vendor` may be the reseller.
    | {normalize_name(column): (_OWN, column) for column in COLUMNS if column not in FACTS}
)


class CableHeader(Aliased):
    hint = "; if they have other headers, name those in [cable_list.columns] of the config"
    _site: CableList

    def __new__(cls, site: CableList) -> Self:
        self = super().__new__(cls, REQUIRED)
        self._site = site
        return self

    def found(self, names: Sequence[str]) -> set[str]:
        return set(map(normalize_name, self._claims(names)))

    def keys(self, names: Sequence[str], warnings: list[str]) -> list[str | None]:
        plain = list(map(normalize_name, names))
        taken = set(map(normalize_name, COLUMNS))
        # An unknown header may come once for each side, as a rack's `U` does.
        keys: list[str | None] = [
            f"{x} {at}" if x and (x in taken or x in plain[:at]) else x
            for at, x in enumerate(plain)
        ]
        for meant, header in self._site.columns.items():
            if header and normalize_name(header) not in plain:
                warnings.append(f"no header is {header!r}, as [cable_list.columns] has {meant}")
        for column, claims in self._claims(names).items():
            (best, first), *others = sorted(claims)
            keys[first] = normalize_name(column)
            for rank, at in (x for x in others if x[0] == best or (best, x[0]) == (_OWN, _USUAL)):
                both = f"{names[first]!r} and {names[at]!r} both mean {column}"
                fix = f"remove one, or set {column} in [cable_list.columns] of the config"
                if rank == best and (rank == _OWN or column in REQUIRED):
                    raise ParseError(f"the header's {both}; {fix}")
                keys[at], keys[first] = None, None if rank == best else keys[first]
                read = "neither" if rank == best else "only the first"
                warnings.append(f"{both}, and {read} is read; {fix}")
        return keys

    def _claims(self, names: Sequence[str]) -> dict[str, list[tuple[int, int]]]:
        """List, by column, the rank and the place of each header that may mean it."""
        chosen: Mapping[str, str] = {x: normalize_name(y) for x, y in self._site.columns.items()}
        mapped = {header: (_MAPPED, column) for column, header in chosen.items() if header}
        plain = list(map(normalize_name, names))
        claims: dict[str, list[tuple[int, int]]] = {}
        for at, (name, sided) in enumerate(zip(plain, _with_sides(plain), strict=True)):
            rank, column = mapped.get(name) or _MEANINGS.get(sided) or (_LAST, "")
            if column and chosen.get(column) != "":
                claims.setdefault(column, []).append((rank, at))
        if {"node_b", "port_b"} <= claims.keys():
            free = sorted(set(range(len(plain))) - {min(x)[1] for x in claims.values()})
            for column, headers in _NEAR_END.items():
                if near := [(_LAST, at) for at in free if plain[at] in headers.split()]:
                    claims.setdefault(column, near)
        return claims


def _with_sides(names: Sequence[str]) -> list[str]:
    """Add the sides to NVIDIA's `Rack, U, Name, HCA/Port, Rack, U, Name, Port`."""
    sided = list(names)
    ports = [at for at, x in enumerate(names) if at and names[at - 1] == "name" and "port" in x]
    if len(ports) == 2:
        for side, start, at in zip("ab", (0, ports[0]), ports, strict=True):
            sided[start:at] = [f"{side}rack" if x == "rack" else x for x in sided[start:at]]
            sided[at - 1 : at + 1] = f"{side}node", f"{side}port"
    return sided
