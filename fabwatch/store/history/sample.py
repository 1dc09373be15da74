"""What history needs of a snapshot, so that the rest can be freed while it waits."""

from collections.abc import Mapping
from typing import NamedTuple

from fabwatch.model.incident import Incident
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.wiring import Wiring
from fabwatch.store.history.columns import GAUGES
from fabwatch.store.history.increments import NEEDED
from fabwatch.util.arrays import Doubles, Floats, Indices


class Sample(NamedTuple):
    time: float
    wiring: Wiring
    totals: Mapping[str, Doubles]
    gauges: Mapping[str, Floats]
    incidents: tuple[Incident, ...]
    silent_ports: Indices
    age_limit: float  # Files are aged by this, which a jump of the clock does not move.

    @classmethod
    def of(cls, snapshot: Snapshot, age_limit: float) -> "Sample":
        totals = {name: x for name, x in snapshot.totals.items() if name in NEEDED}
        gauges = {name: x for name, x in snapshot.gauges.items() if name in GAUGES}
        time = round(snapshot.time * 1000) / 1000  # As the files hold it.
        rest = snapshot.incidents, snapshot.silent_ports, min(age_limit, time)
        return cls(time, snapshot.wiring, totals, gauges, *rest)
