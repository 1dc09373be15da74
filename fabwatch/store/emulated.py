"""Writes an emulated past into a new state folder, for the demo and the benchmarks."""

import asyncio
import json
from collections.abc import Iterator
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path

import numpy as np

from fabwatch.emulator.past import EmulatedPast
from fabwatch.emulator.past_measures import PastMeasures
from fabwatch.model.estimate import NOTHING, Range
from fabwatch.model.incident import Incident
from fabwatch.model.link_measures import of_links
from fabwatch.model.snapshot import Tally
from fabwatch.store.database import Database, Row
from fabwatch.store.event_log import entry_row
from fabwatch.store.link_inventory import Day, StoredLink, day_row, link_row
from fabwatch.store.link_measures import DAYS_KEPT_WHOLE, SUNDAY, measure_row
from fabwatch.store.records import incident_row
from fabwatch.util.arrays import Doubles, Indices
from fabwatch.util.units import DAY

_ROWS_PER_COMMIT = 20_000


def write_past(
    folder: Path, past: EmulatedPast, fabric: str, measures: PastMeasures | None = None
) -> None:
    async def write() -> None:
        for count, row in enumerate(_rows(past, fabric, measures), 1):
            database.write(*row)
            if count % _ROWS_PER_COMMIT == 0:
                await database.commit()
        await database.commit()

    database = Database(folder)
    try:
        asyncio.run(write())
    finally:
        database.close()


def _rows(past: EmulatedPast, fabric: str, measures: PastMeasures | None) -> Iterator[Row]:
    hardware = list(past.hardware())
    for number, (_, since, until, record) in enumerate(hardware, 1):
        yield link_row(StoredLink(number, since, record), until)
    spans = np.array([(0, 0), *((x[1], x[2] or past.end) for x in hardware)])
    midnights = np.arange((past.start // DAY + 1) * DAY, past.end, DAY).tolist()
    for start, end in pairwise([past.start, *midnights, past.end]):
        yield day_row(Day(start, end - 1e-3, np.diff(spans.clip(start, end))[:, 0]))
    if measures:
        yield from _measure_rows(measures, np.array([0, *(x[0] for x in hardware)]), spans)
    incidents, entries = [], list(past.maintenance())
    for incident, own in past.incidents(fabric):
        incidents.append(incident)
        entries += own
        yield incident_row(past.end, incident)
    yield from map(entry_row, sorted(entries, key=lambda entry: entry.time))
    times = [past.start, *midnights, past.end]
    yield from _totals(sorted(incidents, key=lambda x: -(x.resolved_at or 0)), times)


def _measure_rows(measures: PastMeasures, near: Indices, spans: Doubles) -> Iterator[Row]:
    """Yield the rows that the daemon would have kept. The arrays are by link id."""
    past, last = measures.past, int(measures.past.end // DAY)
    far = past.wiring.far[near]
    for day in range(int(past.start // DAY), last + 1):
        time = min((day + 1) * DAY, past.end)
        by_port = measures.counts(day)
        if day % 7 == SUNDAY or day >= last - DAYS_KEPT_WHOLE:
            by_port |= measures.levels(time)
        is_gone = (time <= spans[:, 0]) | (time > spans[:, 1])
        for name, values in of_links(by_port, near, far):
            values[is_gone] = np.nan
            yield measure_row(day, name, values)


def _totals(latest_first: list[Incident], times: list[float]) -> Iterator[Row]:
    lost: dict[str, Range] = {}
    for time in times:
        while latest_first and (latest_first[-1].resolved_at or 0) <= time:
            for waste, hours in latest_first.pop().impact.cost.hours_by_waste.items():
                lost[waste] = lost.get(waste, NOTHING) + hours
        totals = {
            "time": time,
            "gpu_hours_lost": asdict(sum(lost.values(), NOTHING)),
            "gpu_hours_lost_to": {waste: hours.expected for waste, hours in lost.items()},
            "gpu_hours_stranded": 0.0,
            **Tally(seen_seconds=time - times[0])._asdict(),
        }
        yield Row("totals", {"at": time}, {"json": json.dumps(totals)})
