"""The files of history: Parquet, sorted by port, so that one port lies in one row group.

A column can be added with no change of format: in a file that lacks it, its values are unknown.
A column that this version does not know is ignored, and left out when the file is rewritten.
"""

import json
import math
import os
import secrets
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import gmtime, strftime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fabwatch.store.history.rows import (
    COUNTERS,
    GAUGES,
    GRADES,
    NOISY_COUNTERS,
    TIMES,
    Columns,
    Rows,
    locate,
    regroup,
    since,
)
from fabwatch.util.arrow import to_arrow, to_numpy

FORMAT = 1
UNFINISHED = ".history-*.tmp"

_KEY = "fabwatch_history"
_TIME = pa.timestamp("ms", "UTC")
_SCHEMA = pa.schema(
    [
        ("identity", pa.string()),
        ("port", pa.string()),
        ("since", _TIME),
        ("time", _TIME),
        ("incident", pa.bool_()),
        *((name, pa.float32()) for name in (*GAUGES, *COUNTERS)),
        *((since(name), _TIME) for name in COUNTERS),
    ]
)
_REQUIRED = {"identity", "port", "since", "time"}
_NUMBERS = (*TIMES, *GAUGES, *COUNTERS)
# Every file has these counters. It has another only if a source gave it.
_ALWAYS = (
    *("tx_bytes", "rx_bytes", "tx_stall_seconds", "link_downs", "link_transitions"),
    *("symbol_errors", "rx_errors", "uncorrected_codewords"),
)
_NOISY = (*NOISY_COUNTERS, "raw_ber")
_NOISY_OPTICS = ("rx_power_dbm", "tx_power_dbm", "temperature_celsius")
_ENCODINGS = dict.fromkeys((*_NOISY, *_NOISY_OPTICS), "BYTE_STREAM_SPLIT")
_ENCODINGS |= dict.fromkeys(("identity", "port"), "DELTA_BYTE_ARRAY")
_READ_ERRORS = (OSError, pa.ArrowException, ValueError, LookupError, TypeError, AttributeError)


class UnreadableError(Exception):
    def __init__(self, path: Path, reason: str, damaged: bool = False) -> None:
        super().__init__(f"{path} {reason}")
        self.path, self.damaged = path, damaged


@dataclass(frozen=True, slots=True)
class File:
    path: Path
    size: int
    rows: int
    grade: int
    reach: float  # The earliest time that any increment in it was counted from.
    start: float  # The times of its first and last rows.
    end: float
    replaces: tuple[str, ...]  # The files that were merged into it. A crash may leave them.
    counters: frozenset[str] = frozenset()


def describe(path: Path) -> File:
    with _opened(path) as file:
        about = json.loads((file.metadata.metadata or {}).get(_KEY.encode(), "null"))
        if about is None:
            raise UnreadableError(path, "is not a file of fabwatch's history")
        if about["format"] > FORMAT:
            formats = f"format {about['format']}, and this one reads {FORMAT}"
            raise UnreadableError(path, f"is from a newer fabwatch ({formats})")
        _check_columns(file.schema_arrow)
        grade = [each.name for each in GRADES].index(about["resolution"])
        reach, start, end = (float(about[name]) for name in ("reach", "start", "end"))
        size, rows = path.stat().st_size, file.metadata.num_rows
        counters = frozenset(COUNTERS).intersection(file.schema_arrow.names)
        return File(path, size, rows, grade, reach, start, end, tuple(about["replaces"]), counters)


def read_all(path: Path) -> Iterator[Rows]:
    with _opened(path) as file:
        for group in range(file.num_row_groups):
            table = file.read_row_group(group, use_threads=False)
            columns = _columns(table) | {"incident": np.zeros(len(table), np.bool_)}
            if "incident" in table.column_names:
                columns["incident"] = to_numpy(table["incident"], np.bool_)
            yield Rows(table["identity"].combine_chunks(), table["port"].combine_chunks(), columns)


def read_ports(path: Path, identities: Iterable[str]) -> dict[str, Columns]:
    found = {}
    with _opened(path) as file:
        footer, groups = file.metadata, range(file.num_row_groups)
        stored = file.schema_arrow.names
        key, names = stored.index("identity"), [x for x in ("identity", *_NUMBERS) if x in stored]
        wanted: dict[int, list[str]] = {}
        for identity in identities:
            group = bisect_left(
                groups, identity, key=lambda x: footer.row_group(x).column(key).statistics.max
            )
            if group in groups:
                wanted.setdefault(group, []).append(identity)
        for group, in_group in wanted.items():
            table = file.read_row_group(group, names, use_threads=False)
            for identity in in_group:
                if rows := table[locate(table["identity"], identity)]:
                    found[identity] = {name: x.copy() for name, x in _columns(rows).items()}
    return found


def write(
    folder: Path,
    blocks: Iterable[Rows],
    rows: int,
    grade: int,
    replaces: Sequence[File] = (),
    columns: Iterable[str] = (),
) -> File:
    """Write a new file, whole or not at all. `rows` is an upper bound on its number of rows.

    It has the counters of the files that it `replaces`, and those among `columns`.
    """
    given = {*_ALWAYS, *columns}.union(*(file.counters for file in replaces))
    absent = {x for name in COUNTERS if name not in given for x in (name, since(name))}
    schema = pa.schema([field for field in _SCHEMA if field.name not in absent])
    token = secrets.token_hex(4)
    unfinished = folder / UNFINISHED.replace("*", token)
    # A lookup reads a footer, which grows with the groups, and one group. This balances the two.
    groups = regroup(blocks, max(round(6 * math.sqrt(rows)), 4096))
    replaced = tuple(file.path.name for file in replaces)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with pa.OSFile(os.fspath(unfinished), "w") as sink:
            written, reach, start, end = _write_groups(sink, schema, groups, grade, replaced)
            os.fsync(sink.fileno())
        stamp = strftime("%Y%m%dT%H%M%SZ", gmtime(start))
        path = folder / f"{stamp}-{GRADES[grade].name}-{token}.parquet"
        size = unfinished.stat().st_size
        unfinished.rename(path)
    finally:
        with suppress(OSError):
            unfinished.unlink()
        pa.default_memory_pool().release_unused()  # Otherwise each thread keeps its peak.
    return File(
        path, size, written, grade, reach, start, end, replaced, frozenset(COUNTERS) - absent
    )


def _write_groups(
    sink: pa.OSFile, schema: pa.Schema, groups: Iterable[Rows], grade: int, replaces: Sequence[str]
) -> tuple[int, float, float, float]:
    rows, reach, start, end = 0, math.inf, math.inf, -math.inf
    with pq.ParquetWriter(
        sink,
        schema,
        compression="zstd",
        use_dictionary=False,
        column_encoding={name: x for name, x in _ENCODINGS.items() if name in schema.names},
        write_statistics=["identity", "time"],
        write_page_checksum=True,
        store_schema=False,  # With it, Arrow's readers hide the metadata added below.
    ) as writer:
        for group in groups:
            writer.write_table(_table(group, schema), len(group))
            rows, times = rows + len(group), group.columns["time"]
            start, end = min(start, float(times.min())), max(end, float(times.max()))
            for name in TIMES.keys() & group.columns.keys():
                reach = float(np.fmin.reduce(group.columns[name], initial=reach))
        about = {"format": FORMAT, "resolution": GRADES[grade].name, "replaces": replaces}
        about |= {"reach": reach, "start": start, "end": end}
        writer.add_key_value_metadata({_KEY: json.dumps(about)})
    return rows, reach, start, end


def _table(rows: Rows, schema: pa.Schema) -> pa.Table:
    arrays = {"identity": rows.identities, "port": rows.names}
    for name, values in rows.columns.items():
        missing = np.isnan(values)
        if name in TIMES:
            milliseconds = np.rint(np.where(missing, 0, values) * 1000).astype(np.int64)
            arrays[name] = to_arrow(milliseconds, missing).view(_TIME)
        else:
            arrays[name] = to_arrow(values, missing)
    every = [arrays.get(field.name) or pa.nulls(len(rows), field.type) for field in schema]
    return pa.Table.from_arrays(every, schema=schema)


def _check_columns(schema: pa.Schema) -> None:
    if missing := _REQUIRED - set(schema.names):
        raise ValueError(f"it has no column {min(missing)}")
    for field in schema:
        if field.name in _SCHEMA.names and field.type != _SCHEMA.field(field.name).type:
            raise ValueError(f"its column {field.name} has the wrong type")


def _columns(table: pa.Table) -> Columns:
    columns: Columns = {
        name: to_numpy(column, np.int64) / 1000 if name in TIMES else to_numpy(column, np.float32)
        for name, column in zip(table.column_names, table.columns, strict=True)
        if name in _NUMBERS and column.null_count < len(table)
    }
    for name in COUNTERS:
        if name in columns and since(name) not in columns:
            columns[since(name)] = np.where(np.isnan(columns[name]), np.nan, columns["since"])
    return columns


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with (
            pa.OSFile(os.fspath(path)) as source,
            pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=False) as file,
        ):
            yield file
    except MemoryError:
        raise
    except _READ_ERRORS as error:
        if number := getattr(error, "errno", None):  # An error of the system is not damage.
            raise UnreadableError(path, f"cannot be read ({os.strerror(number)})") from error
        reason = str(error).partition("\n")[0]
        raise UnreadableError(path, f"is damaged ({reason})", damaged=True) from error
