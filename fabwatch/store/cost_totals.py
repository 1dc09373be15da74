"""Stores the cost totals that have been published, so that none falls after a crash.

A crash sets the engine's totals back to the last checkpoint. Prometheus would read that fall as a
counter reset, and count the whole total again.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fabwatch.model.cost import Cost, Waste
from fabwatch.model.estimate import NOTHING, Range, worse
from fabwatch.model.snapshot import Snapshot, Tally
from fabwatch.model.state_codec import StateCodec, encode
from fabwatch.store.database import Database, Row

_Hours = Mapping[Waste, Range]


@dataclass(frozen=True, slots=True)
class _Totals:
    hours: _Hours = field(default_factory=dict)
    stranded_hours: float = 0.0
    seen_seconds: float = 0.0
    price: float = 0.0
    money_offset: float = 0.0
    incidents: Mapping[int, _Hours] = field(default_factory=dict)
    jobs: Mapping[str, _Hours] = field(default_factory=dict)


class CostTotals:
    def __init__(self, database: Database) -> None:
        self._floor = _Totals()
        (self._last,) = database.records(_Totals, "SELECT record FROM published") or [_Totals()]

    def load(self, engine: StateCodec) -> None:
        """Use the checkpoint's totals until the first step, if the database has none."""
        if self._last == _Totals():
            self._last = _Totals(
                engine.value("pricing/hours", _Hours, {}),
                engine.value("pricing/hours_stranded", float, 0.0),
                engine.value("tallies/tally", Tally, Tally()).seen_seconds,
            )

    def resume(self, restored: bool) -> None:
        """Set the floor. With no checkpoint it is 0, since catching up might take months."""
        self._floor = self._last = self._last if restored else _Totals()

    def apply_floor(self, snapshot: Snapshot) -> Snapshot:
        """Return the snapshot with no total lower than it was before the restart."""
        floor, last, whole = self._floor, self._last, snapshot.impact
        stranded = max(whole.gpu_hours_stranded, floor.stranded_hours)
        seen = max(snapshot.tally.seen_seconds, floor.seen_seconds)
        repriced = (last.price - _price(snapshot)) * sum(x.expected for x in last.hours.values())
        incidents = tuple(
            replace(x, impact=replace(x.impact, cost=_at_least(x.impact.cost, hours)))
            if (hours := floor.incidents.get(x.id))
            else x
            for x in snapshot.incidents
        )
        jobs = tuple(
            replace(x, cost=_at_least(x.cost, hours))
            if (hours := floor.jobs.get(str(x.job.key)))
            else x
            for x in snapshot.jobs
        )
        cost = _at_least(whole.cost, floor.hours)
        return replace(
            snapshot,
            impact=replace(whole, cost=cost, gpu_hours_stranded=stranded),
            tally=snapshot.tally._replace(seen_seconds=seen),
            # The first price also applies to what was lost before it.
            money_offset=last.money_offset + repriced if last.price else 0.0,
            incidents=incidents,
            jobs=jobs,
        )

    def rows_for(self, snapshot: Snapshot) -> list[Row]:
        """Build the rows that must be committed before this snapshot is published."""
        whole, before = snapshot.impact, self._last
        self._last = _Totals(
            whole.cost.hours_by_waste,
            whole.gpu_hours_stranded,
            snapshot.tally.seen_seconds,
            _price(snapshot),
            snapshot.money_offset,
            {x.id: hours for x in snapshot.incidents if (hours := x.impact.cost.hours_by_waste)},
            {str(x.job.key): hours for x in snapshot.jobs if (hours := x.cost.hours_by_waste)},
        )
        if self._last == before:
            return []
        return [Row("published", {"id": 0}, {"record": encode(_Totals, self._last)})]


def _price(snapshot: Snapshot) -> float:
    price = snapshot.impact.cost.price
    return price.per_gpu_hour if price else 0.0


def _at_least(cost: Cost, floor: _Hours) -> Cost:
    hours = cost.hours_by_waste
    higher = {waste: worse(hours.get(waste, NOTHING), least) for waste, least in floor.items()}
    return replace(cost, hours_by_waste={**hours, **higher})
