"""Writes a run of the emulator as the files that `analyze` reads, with the truth beside them."""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from fabwatch.emulator.emulator import Emulator
from fabwatch.emulator.sources import EmulatedSources
from fabwatch.formats.tables.small_tables import write_topology
from fabwatch.model.batch import MISSING, Batch
from fabwatch.model.topology import NO_DETAILS, Module
from fabwatch.util.arrays import Bools
from fabwatch.util.errors import InputError
from fabwatch.util.units import iso_time

_ROWS_PER_GROUP = 500_000
_MODULE_FIELDS = ("vendor", "part", "serial")


def record(emulator: Emulator, times: Iterable[float], folder: Path, seed: int) -> int:
    """Write the trace, topology, jobs and ground truth. Return the number of trace rows."""
    _claim(folder)
    times = iter(times)
    start = next(times)
    sources = EmulatedSources(emulator, seed, start)
    rows = _write_trace(map(sources.read, chain([start], times)), folder / "trace.parquet")
    (folder / "topology.csv").write_text(write_topology(emulator.circuits.plan(emulator.cabling)))
    _write_jobs(emulator, folder / "jobs.csv")
    truth = {"fabric": emulator.scenario.fabric, "seed": seed, "faults": emulator.truth()}
    if emulator.scenario.source_fault:
        truth["source_faults"] = sources.truth()
    (folder / "truth.json").write_text(json.dumps(truth, indent=2) + "\n")
    return rows


def _claim(folder: Path) -> None:
    """Replace only an earlier run's files, since a site's own tables have the same names."""
    if not (folder / "truth.json").exists():
        for name in ("trace.parquet", "topology.csv", "jobs.csv"):
            if (folder / name).exists():
                raise InputError(f"{folder / name} is not an emulated run's; choose another folder")
        (folder / "truth.json").touch()  # So that a run that is interrupted can be repeated.


def _write_trace(steps: Iterator[list[Batch]], path: Path) -> int:
    previous = next(steps)
    tables = _TraceTables(previous)
    waiting, rows = list(map(tables.convert, previous)), 0
    schema = pa.unify_schemas([table.schema for table in waiting])
    names = [field.name for field in schema if pa.types.is_dictionary(field.type)]
    with pyarrow.parquet.ParquetWriter(
        path, schema, compression="zstd", use_dictionary=names
    ) as writer:
        for batches in steps:
            if sum(map(len, waiting)) >= _ROWS_PER_GROUP:
                rows, waiting = rows + _flush(writer, waiting), []
            # A source that has not refreshed gives the same batch again.
            waiting += [tables.convert(x) for x in batches if all(x is not y for y in previous)]
            previous = batches
        return rows + _flush(writer, waiting)


def _flush(writer: Any, tables: list[Any]) -> int:
    whole = pa.concat_tables([writer.schema.empty_table(), *tables], promote_options="default")
    writer.write_table(whole)
    return len(whole)


class _TraceTables:
    """Converts batches to rows of one trace.

    A trace does not name its sources, so a counter that two give at different widths is written
    only at the wider one. Otherwise it would jump back and forth once the narrow one is full.
    """

    def __init__(self, first: list[Batch]) -> None:
        self._first = first
        # By the id of a batch's ports, which its source keeps:
        self._labels: dict[int, tuple[object, dict[str, Any]]] = {}
        self._wider: dict[int, dict[str, Bools]] = {}

    def convert(self, batch: Batch) -> Any:
        size, wider = len(batch.ports), self._rows_with_wider(batch)
        columns = {"time": np.full(size, batch.time), **self._label_columns(batch)}
        has_values = np.zeros(size, np.bool_)
        for name, counter in batch.counters.items():
            values = counter.raw if counter.scale == 1 else counter.raw * counter.scale
            unknown = (counter.raw == MISSING) | wider.get(name, False)
            columns[name] = pa.array(values, mask=unknown)
            has_values |= ~unknown
        for name, gauge in batch.gauges.items():
            unknown = np.isnan(gauge)
            columns[name] = pa.array(
                gauge if name.endswith("_ber") else gauge.round(2), mask=unknown
            )
            has_values |= ~unknown
        return pa.table(columns).filter(has_values)

    def _label_columns(self, batch: Batch) -> dict[str, Any]:
        details, columns = self._labels.get(id(batch.ports), (None, {}))
        if details is not batch.details and (batch.details or not columns):
            texts: dict[str, list[str | None]] = {
                "node": [port.node for port in batch.ports],
                "port": [port.port for port in batch.ports],
            }
            if batch.details:
                rows = range(len(batch.ports))
                modules = [batch.details.get(row, NO_DETAILS).module or Module() for row in rows]
                texts |= {f"module_{x}": [getattr(m, x) for m in modules] for x in _MODULE_FIELDS}
            columns = {
                x: pa.array(each, pa.string()).dictionary_encode() for x, each in texts.items()
            }
            self._labels[id(batch.ports)] = batch.details, columns
        return columns

    def _rows_with_wider(self, batch: Batch) -> Mapping[str, Bools]:
        """For each counter, find the rows that another source gives with more bits."""
        if id(batch.ports) not in self._wider:
            rows = self._wider.setdefault(id(batch.ports), {})
            for other in (x for x in self._first if x.source != batch.source):
                ports = set(other.ports)
                shared = np.array([port in ports for port in batch.ports])
                for name in other.counters.keys() & batch.counters.keys():
                    is_wider = other.counters[name].ceiling > batch.counters[name].ceiling
                    rows[name] = (shared & is_wider) | rows.get(name, False)
        return self._wider[id(batch.ports)]


def _write_jobs(emulator: Emulator, path: Path) -> None:
    rows = []
    for job in emulator.jobs:
        start, end = (None if time is None else iso_time(time) for time in (job.start, job.end))
        nodes = ",".join(job.nodes)
        rows.append((job.name, nodes, job.gpus, start, end, job.comm_share, job.outcome))
    with path.open("w", newline="", encoding="utf-8") as file:
        header = "job", "nodes", "gpus", "start", "end", "comm_share", "state"
        csv.writer(file, lineterminator="\n").writerows([header, *rows])
