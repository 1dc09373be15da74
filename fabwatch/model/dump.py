"""A live fabric's forwarding tables, and when each was read."""

from collections.abc import Mapping
from typing import NamedTuple

from fabwatch.model.wiring import Routes


class Dump(NamedTuple):
    """A source returns the same object until it has read some table again."""

    routes: Routes
    read_at: Mapping[str, float]  # By switch: when the last reading that it answered began.
    began_at: float  # Of the last dump of all switches. One read before then did not answer it.
    is_steady: bool  # That dump changed no table, nor has any reading since, so none is torn.
