"""Writes a run of the emulator as the files that `analyze` reads, with the truth beside them."""

import csv
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from fabwatch.emulator.emulator import Emulator
from fabwatch.formats.tables.small_tables import write_topology
from fabwatch.model.batch import MISSING, Batch
from fabwatch.util.units import iso_time

_ROWS_PER_GROUP = 500_000


def record(emulator: Emulator, times: Iterable[float], folder: Path, seed: int) -> int:
    """Write the trace, topology, jobs and ground truth. Return the number of trace rows."""
    ports = [port for link in emulator.cabling.links for port in link[:2]]
    names = {
        "node": pa.array([port.node for port in ports]).dictionary_encode(),
        "port": pa.array([port.port for port in ports]).dictionary_encode(),
    }
    tables = (_table(emulator.sample(time), names) for time in times)
    waiting, rows = [next(tables)], 0
    with pyarrow.parquet.ParquetWriter(
        folder / "trace.parquet", waiting[0].schema, compression="zstd", use_dictionary=list(names)
    ) as writer:
        for table in tables:
            if len(waiting) * len(ports) >= _ROWS_PER_GROUP:
                rows, waiting = rows + _flush(writer, waiting), []
            waiting.append(table)
        rows += _flush(writer, waiting)
    (folder / "topology.csv").write_text(write_topology(emulator.cabling))
    _write_jobs(emulator, folder / "jobs.csv")
    truth = {"fabric": emulator.scenario.fabric, "seed": seed, "faults": emulator.truth()}
    (folder / "truth.json").write_text(json.dumps(truth, indent=2) + "\n")
    return rows


def _flush(writer: Any, tables: list[Any]) -> int:
    writer.write_table(pa.concat_tables(tables))
    return sum(map(len, tables))


def _table(batch: Batch, names: dict[str, Any]) -> Any:
    columns = {"time": np.full(len(batch.ports), batch.time), **names}
    for name, counter in batch.counters.items():
        values = counter.raw if counter.scale == 1 else counter.raw * counter.scale
        columns[name] = pa.array(values, mask=counter.raw == MISSING)
    for name, gauge in batch.gauges.items():
        columns[name] = pa.array(gauge.round(2), mask=np.isnan(gauge))
    return pa.table(columns).filter(~np.isnan(batch.gauges["up"]))


def _write_jobs(emulator: Emulator, path: Path) -> None:
    rows = []
    for job in emulator.jobs:
        start, end = (None if time is None else iso_time(time) for time in (job.start, job.end))
        rows.append((job.name, ",".join(job.nodes), job.gpus, start, end, job.comm_share))
    with path.open("w", newline="", encoding="utf-8") as file:
        header = "job", "nodes", "gpus", "start", "end", "comm_share"
        csv.writer(file, lineterminator="\n").writerows([header, *rows])
