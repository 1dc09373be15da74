"""Writes the stored past as flat Parquet tables. docs/export.md describes each column."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fabwatch.analytics import frames
from fabwatch.model.cost import Waste
from fabwatch.model.link_record import COLUMNS, LinkRecord
from fabwatch.store.changes import ROUNDING
from fabwatch.store.database import Reader
from fabwatch.util.errors import FabwatchError

_TEXT, _INT, _FLOAT, _BOOL = pa.string(), pa.int64(), pa.float64(), pa.bool_()
_TIME = pa.timestamp("ms", "UTC")
_ROWS_PER_GROUP = 100_000

_Column = tuple[pa.DataType, str]  # Its type, and the SQL that gives its value.


def _fields(kind: pa.DataType, *paths: str, **named: str) -> dict[str, _Column]:
    """Describe columns that are fields of a row's JSON. A path's last part is the name."""
    named = {path.rpartition(".")[2]: path for path in paths} | named
    return {name: (kind, f"json_extract(json, '$.{path}')") for name, path in named.items()}


def _cost(prefix: str) -> dict[str, _Column]:
    lost = f"{prefix}gpu_hours_lost"
    return _fields(
        _FLOAT,
        gpu_hours_lost=f"{lost}.expected",
        **{f"gpu_hours_lost_{x}": f"{lost}.{x}" for x in ("low", "high")},
        **{f"gpu_hours_lost_to_{x}": f"{lost}_to.{x}.expected" for x in Waste},
    ) | _fields(_BOOL, f"{prefix}priced")


class _Table(NamedTuple):
    source: str  # The stored table.
    document: str  # Its column of JSON.
    period: str  # The condition on its rows, from ?1 to ?2.
    key: list[str]  # A row that lacks the first of these is damaged.
    columns: Mapping[str, _Column]


# Until `_with_link_ids`, `link_id` holds the identities of the row's ports.
_INCIDENT_PORTS = """(
    SELECT ports FROM events WHERE incident = json_extract(json, '$.id') AND ports != '[]'
    AND +type != 'merged' AND json_array_length(json, '$.ports') <= 2 ORDER BY id DESC LIMIT 1
)"""
_JOBS_IN_PERIOD = "at >= ?1 AND start <= ?2"
_TABLES = {
    "incidents": _Table(
        *("incidents", "json"),
        f"""(began_at <= ?2 AND (at >= ?1 OR NOT resolved)
        OR id IN (SELECT incident FROM events WHERE at BETWEEN ?1 AND ?2)
        OR id IN (SELECT CASE WHEN json_valid(json) THEN json_extract(json, '$.incident') END
            FROM runs WHERE {_JOBS_IN_PERIOD} AND (start < ?1 OR at > ?2)))""",
        ["id"],
        _fields(_INT, "id")
        | _fields(_TEXT, "key", "kind", "severity", "state")
        | _fields(_TIME, "began_at", "opened_at", "resolved_at")
        | _fields(_INT, "merged_into")
        | {"link_id": (_INT, _INCIDENT_PORTS)}
        | _fields(_TEXT, "ports", racks="ports")
        | _fields(_TEXT, "cable", "summary", "cause", "action")
        | _fields(_TIME, acknowledged_at="acknowledged.at", repaired_at="repair.at")
        | _fields(_TEXT, acknowledged_by="acknowledged.by", repaired_by="repair.by")
        | _fields(_TEXT, repair_state="repair.state")
        | _fields(_INT, "impact.gpus_affected", "impact.gpus_at_risk")
        | _cost("impact.")
        | _fields(_TEXT, "impact.jobs"),
    ),
    "events": _Table(
        *("events", "record", "at BETWEEN ?1 AND ?2", ["type"]),
        {"id": (_INT, "id"), "time": (_TIME, "at")}
        | _fields(_TEXT, "type")
        | {"incident_id": (_INT, "incident"), "link_id": (_INT, "ports")}
        | _fields(_INT, silence_id="silence")
        | _fields(_TEXT, "ports", "text", author="by", before_json="before", after_json="after"),
    ),
    "jobs": _Table(
        *("runs", "json", _JOBS_IN_PERIOD, ["job", "started_at"]),
        _fields(_TEXT, "job", "title", "user")
        | _fields(_TIME, started_at="start", ended_at="end")
        | _fields(_BOOL, "running")
        | _fields(_INT, "gpus")
        | _fields(_TEXT, "nodes", "outcome", "verdict", "effect", "summary")
        | _fields(_INT, "watched_seconds", "blind_seconds", incident_id="incident")
        | _cost(""),
    ),
}
# The columns that are stored as lists, and what each keeps of an item. An event's port is a list.
_LISTS: dict[str, Callable[[Any], str | None]] = {
    "ports": lambda x: f"{x[0]}:{x[1]}" if isinstance(x, list) else f"{x['node']}:{x['port']}",
    "racks": lambda port: port.get("rack"),
    "jobs": str,
    "nodes": str,
}
_LINK_TYPES = {"speed_gbps": _FLOAT, "length_m": _FLOAT, "installed": _TIME, "replaced": _TIME}
_LINKS = {"id": _INT, "name": _TEXT, "since": _TIME, "until": _TIME, "hours": _FLOAT}
SCHEMAS = {
    **{x: pa.schema({name: y[0] for name, y in _TABLES[x].columns.items()}) for x in _TABLES},
    "links": pa.schema(_LINKS | {x: _LINK_TYPES.get(x, _TEXT) for x in COLUMNS}),
}


def export(
    database: Reader,
    table: str,
    path: str,
    start: float,
    end: float,
    live: Sequence[Mapping[str, Any]] = (),
    unstored: Mapping[int, LinkRecord] | None = None,
) -> None:
    """Write one table. `live` has the snapshot's incidents or jobs, which replace stored ones.

    `unstored` has the links that may have no row in the inventory, by ids that are not in use.
    """
    start, end, schema = start - ROUNDING, end + ROUNDING, SCHEMAS[table]
    if table == "links":
        links = _links(database, unstored)
        hours = frames.hours(database, links[links.index > 0], start, end)
        links = links.assign(name=frames.link_names(links), hours=hours).fillna({"hours": 0})
        groups = iter([links.reset_index(names="id")])
    else:
        groups = _groups(database, _TABLES[table], start, end, live)
        if "link_id" in schema.names:
            ids = _link_ids(_links(database, unstored))
            groups = (_with_link_ids(group, ids) for group in groups)
    try:
        with pq.ParquetWriter(path, schema, compression="zstd") as writer:
            for group in groups:
                arrays = [_typed(group[field.name], field.type) for field in schema]
                writer.write_table(pa.table(arrays, schema))
    except OSError as error:
        raise FabwatchError(f"cannot write {path} on the daemon's host: {error}") from None


def _groups(
    database: Reader, table: _Table, start: float, end: float, live: Sequence[Mapping[str, Any]]
) -> Iterator[pd.DataFrame]:
    """Yield a table's rows in parts, so that a long period needs no more memory."""

    def read(source: str, *values: object) -> pd.DataFrame:
        columns = (f"CAST({y} AS TEXT)" if x == _TEXT else y for x, y in table.columns.values())
        query = f"SELECT {', '.join(columns)} FROM ({source}) AS stored WHERE json_valid(json)"
        frame = pd.DataFrame(database.rows(query, *values), columns=[*table.columns], dtype=object)
        for name in _LISTS.keys() & table.columns.keys():
            texts = {x: _joined(x, _LISTS[name]) for x in frame[name].dropna().unique()}
            frame[name] = frame[name].map(texts).astype(object)
        return frame.dropna(subset=table.key[0])

    fresh = [read("SELECT value AS json FROM json_each(?)", json.dumps(live))] if live else []
    replaced = {x for part in fresh for x in part[table.key].itertuples(index=False)}
    last = database.last("rowid", table.source) or 0
    first = database.rows(f"SELECT min(rowid) FROM {table.source}")[0][0] or 0
    source = f"SELECT {table.document} AS json, * FROM {table.source} NOT INDEXED"
    source += f" WHERE rowid BETWEEN ?3 AND ?4 AND {table.period}"
    for low in range(first, last + 1, _ROWS_PER_GROUP):
        part = read(source, start, end, low, low + _ROWS_PER_GROUP - 1)
        if replaced and len(part):
            part = part[[x not in replaced for x in part[table.key].itertuples(index=False)]]
        yield from [part] * bool(len(part))
    yield from fresh


def _joined(items: str, name_of: Callable[[Any], str | None]) -> str | None:
    try:
        return ", ".join(dict.fromkeys(filter(None, map(name_of, json.loads(items))))) or None
    except (ValueError, TypeError, LookupError, AttributeError):  # The row is damaged.
        return None


def _links(database: Reader, unstored: Mapping[int, LinkRecord] | None) -> pd.DataFrame:
    stored = frames.links(database)
    current = stored[stored["until"] == np.inf]
    known = {frozenset(x) for x in zip(current["a_identity"], current["b_identity"], strict=True)}
    more = {
        number: record.columns()
        for number, record in (unstored or {}).items()
        if frozenset(end.identity for end in record[:2]) not in known
    }
    return (
        pd.concat([stored, pd.DataFrame([*more.values()], [*more], dtype=object)])
        if more
        else stored
    )


def _link_ids(links: pd.DataFrame) -> pd.DataFrame:
    """Index the links by each way in which the event log may list their ports."""
    a, b = (links[f"{x}_identity"].map(json.dumps, na_action="ignore").astype(str) for x in "ab")
    ids = pd.concat(
        pd.DataFrame({"link_id": "[" + ports + "]", "since": links["since"], "found": links.index})
        for ports in (a, b, a + ", " + b, b + ", " + a)
    )
    ids = ids.dropna(subset="link_id").fillna({"since": np.inf}).sort_values(["since", "found"])
    # What happened before a link was first stored goes to its first row.
    ids["since"] = ids["since"].where(ids["link_id"].duplicated(), -np.inf)
    return ids.sort_values("since", kind="stable").astype({"link_id": object})


def _with_link_ids(rows: pd.DataFrame, ids: pd.DataFrame) -> pd.DataFrame:
    at = _seconds(rows["time" if "time" in rows else "began_at"]).fillna(0)
    asked = rows[["link_id"]].assign(at=at).sort_values("at")
    found = pd.merge_asof(asked, ids, left_on="at", right_on="since", by="link_id")
    return rows.assign(link_id=found["found"].set_axis(asked.index))


def _seconds(times: "pd.Series[Any]") -> "pd.Series[float]":
    """Read a column of Unix seconds or of ISO 8601 times."""
    if pd.api.types.infer_dtype(times) != "string":
        return pd.to_numeric(times, errors="coerce").astype(float)
    parsed = pd.to_datetime(times, errors="coerce", format="ISO8601", utc=True)
    return (parsed - pd.Timestamp(0, tz="UTC")).dt.total_seconds()


def _typed(values: "pd.Series[Any]", kind: pa.DataType) -> pa.Array:
    """Convert a column. A value of the wrong type, in a damaged row, becomes null."""
    if kind == _TEXT:
        return pa.array(values, kind, from_pandas=True)
    numbers = _seconds(values) * 1000 if kind == _TIME else pd.to_numeric(values, errors="coerce")
    array = numbers.to_numpy(float)
    is_missing = ~(np.abs(array) < 2**62)
    if kind == _FLOAT:
        return pa.array(array, mask=is_missing)
    return pa.array(np.where(is_missing, 0, array).round().astype(int), mask=is_missing).cast(kind)
