"""Ports' addresses as columns of numbers, which stay small on a fabric of any size."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from enum import IntEnum
from functools import cached_property
from hashlib import blake2b
from ipaddress import IPv6Address, ip_address
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fabwatch.util.arrays import Bools, Bytes, Counts, Indices

MAX_LMC = 7
MULTICAST_LIDS = 0xC000
_PCI = re.compile(r"(?:pci:)?(?:([\da-f]{1,8}):)?([\da-f]{2}):([01][\da-f])(?:\.([0-7]))?")


class AddressType(IntEnum):
    """The values are stored, and sent by agents."""

    LID = 1
    GUID = 2  # An adapter port's, or a switch chip's.
    PCI = 3
    IP = 4  # Or a GID.
    NAME = 5  # Another name on its host, such as an RDMA port's interface.
    BRIDGE = 6  # The PCI address at the upper end of a PCIe link.


class Address(NamedTuple):
    type: int
    value: int  # Text is hashed.
    lmc: int = 0  # The port has 2**lmc LIDs, from `value` up.
    number: int = 0  # The port's number on its switch chip. 0 on a host.


def parse_ip(text: str) -> IPv6Address | None:
    """Read an IP address or a GID in any spelling. IPv4 gets its mapped form, as in a RoCE GID."""
    text = text.strip().strip("[]").partition("%")[0].partition("/")[0]
    with suppress(ValueError):
        address = ip_address(text)
        address = IPv6Address(int(address) | 0xFFFF << 32) if address.version == 4 else address
        return None if int(address) in (0, 0xFFFF << 32) else address
    return None


def parse_pci(text: str) -> range:
    """Return the numbers of a PCI function, or of all eight if only the device is given."""
    if not (match := _PCI.fullmatch(text.strip().lower())):
        return range(0)
    first = int(match[1] or "0", 16) << 16 | int(match[2], 16) << 8 | int(match[3], 16) << 3
    return range(first + int(match[4] or 0), first + int(match[4] or 7) + 1)


def hashed(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest())


def host_addresses(
    pci: str, names: Iterable[str] = (), ips: Iterable[str] = (), bridge: str = ""
) -> list[Address]:
    """Convert what a host says of a port. Text that is no address is left out."""
    parsed = filter(None, map(parse_ip, ips))
    return [
        *(Address(AddressType.PCI, x) for x in parse_pci(pci)[:1]),
        *(Address(AddressType.BRIDGE, x) for x in parse_pci(bridge)[:1]),
        *(Address(AddressType.NAME, hashed(x.encode())) for x in dict.fromkeys(names)),
        *(Address(AddressType.IP, hashed(x.packed)) for x in dict.fromkeys(parsed)),
    ]


@dataclass(frozen=True, eq=False)
class AddressTable:
    """A row for each address of each port. The columns after `port` are those of `Address`."""

    port: NDArray[np.int32]
    type: Bytes
    value: Counts
    lmc: Bytes
    number: Bytes

    @classmethod
    def from_columns(cls, *columns: Any) -> "AddressTable":
        types = np.int32, np.uint8, np.uint64, np.uint8, np.uint8
        return cls(*map(np.asarray, columns, types))

    @classmethod
    def from_ports(cls, addresses: Iterable[Iterable[Address]]) -> "AddressTable":
        return cls.from_rows([(port, *x) for port, each in enumerate(addresses) for x in each])

    @classmethod
    def from_rows(cls, rows: Sequence[tuple[int, ...]]) -> "AddressTable":
        return cls.from_columns(*(zip(*rows, strict=True) if rows else [()] * len(fields(cls))))

    @classmethod
    def from_subnet(cls, guids: Any, lids: Any, lmcs: Any, numbers: Any) -> "AddressTable":
        """Take a column of each, by port. A GUID or a LID of 0 is unknown."""
        ports, ones = np.arange(len(guids)), np.ones(len(guids), np.uint8)
        by_guid = cls.from_columns(ports, ones * AddressType.GUID, guids, ones * 0, numbers)
        by_lid = cls.from_columns(ports, ones * AddressType.LID, lids, lmcs, numbers)
        return cls.join([x[x.value > 0] for x in (by_guid, by_lid)])

    @classmethod
    def join(cls, tables: Sequence["AddressTable"]) -> "AddressTable":
        columns = zip(*(x.columns.values() for x in (NO_ADDRESSES, *tables)), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.port)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, AddressTable)
            and all(map(np.array_equal, self.columns.values(), other.columns.values()))
        )

    def __getitem__(self, rows: Bools | Indices) -> "AddressTable":
        return AddressTable(*(x[rows] for x in self.columns.values()))

    @property
    def columns(self) -> dict[str, NDArray[Any]]:
        return {x.name: getattr(self, x.name) for x in fields(self)}

    def renumbered(self, ports: Indices) -> "AddressTable":
        """Replace each port by its entry in `ports`, and drop those whose entry is negative."""
        new = ports[self.port]
        table = AddressTable(new.astype(np.int32), self.type, self.value, self.lmc, self.number)
        return table if (new >= 0).all() else table[new >= 0]

    def find(self, type: AddressType, first: int, last: int | None = None) -> "AddressTable":
        """Return the rows with an address, or with any in a range."""
        start = self.value.searchsorted(np.uint64(first), "left", self._order)
        end = self.value.searchsorted(np.uint64(last or first), "right", self._order)
        rows = self._order[start:end]
        return self[rows[self.type[rows] == type]]

    @cached_property
    def _order(self) -> Indices:
        return self.value.argsort(kind="stable")


NO_ADDRESSES = AddressTable.from_ports(())
