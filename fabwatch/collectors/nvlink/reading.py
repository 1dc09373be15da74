"""What the collector needs of a GPU maker's tool."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fabwatch.formats.gpus import GpuLinks
from fabwatch.model.address_table import Address
from fabwatch.model.batch import Row

TIMEOUT = 20  # Seconds, for each command.


class Reading(NamedTuple):
    links: dict[int, GpuLinks]
    rows: list[Row]  # The GPUs' other ports.
    answering: set[int]
    problems: list[str]
    served: Mapping[str, str | None] = {}  # The GPU that each adapter serves.
    rack: str | None = None
    addresses: Mapping[int, Sequence[Address]] = {}  # By GPU.
