"""The ordered steps that bring an older database or checkpoint up to date.

To change what is stored, append a function to `DATABASE` or `CHECKPOINT`. The format number is
the length of the list, so never reorder, edit or remove a step that has been released. A step works
on plain JSON and SQL, not on the model's classes, since those will change again.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from sqlite3 import Connection
from typing import Any

import numpy as np

from fabwatch.model.state_codec import Arrays
from fabwatch.model.topology import port_from_name

_DAMAGED = (ValueError, TypeError, LookupError, AttributeError)


def update_arrays(arrays: Arrays, pattern: str, change: Callable[[Any], Any]) -> None:
    """Pass the JSON arrays whose names match `pattern` through `change`.

    `change` gets the whole of a `StateCodec.value`, or one list at a time of `StateCodec.rows`.
    """
    for name in filter(re.compile(rf"({pattern})\.json").fullmatch, list(arrays)):
        lines = (json.dumps(change(json.loads(x))) for x in arrays[name].tobytes().splitlines())
        arrays[name] = np.frombuffer("\n".join(lines).encode(), np.uint8)


def _execute(connection: Connection, script: str) -> None:
    """Run statements that are separated by blank lines. `executescript` would commit first."""
    for statement in script.split("\n\n"):
        connection.execute(statement)


# In every table, `at` is the time by which rows are pruned.
_FIRST_TABLES = """
CREATE TABLE incidents (
    id INTEGER PRIMARY KEY, key TEXT, began_at REAL, at REAL, resolved INTEGER,
    json TEXT, record TEXT
)

CREATE INDEX incidents_by_time ON incidents (resolved, at)

CREATE INDEX incidents_by_key ON incidents (key)

CREATE TABLE link_events (link TEXT, at REAL, json TEXT, PRIMARY KEY (link, at))

CREATE INDEX link_events_by_time ON link_events (at)

CREATE TABLE runs (
    job TEXT, start REAL, alias TEXT, title TEXT, at REAL, json TEXT, PRIMARY KEY (job, start)
)

CREATE INDEX runs_by_alias ON runs (alias)

CREATE INDEX runs_by_title ON runs (title)

CREATE INDEX runs_by_time ON runs (at)

CREATE TABLE totals (at REAL PRIMARY KEY, json TEXT)

CREATE TABLE silences (id INTEGER PRIMARY KEY, at REAL, record TEXT)

CREATE TABLE outbox (
    receiver TEXT, place INTEGER, at REAL, record TEXT, PRIMARY KEY (receiver, place)
)

CREATE TABLE told (
    receiver TEXT, incident INTEGER, severity TEXT, acknowledged INTEGER,
    PRIMARY KEY (receiver, incident)
)"""

# `ports` is a JSON list of port identities. Triggers keep `event_ports`, its index, up to date.
_EVENT_LOG = """
CREATE TABLE events (
    id INTEGER PRIMARY KEY AUTOINCREMENT, at REAL, type TEXT, incident INTEGER,
    ports TEXT, record TEXT
)

CREATE INDEX events_by_incident ON events (incident)

CREATE INDEX events_by_time ON events (at)

CREATE TABLE event_ports (event INTEGER, port TEXT, PRIMARY KEY (event, port))

CREATE INDEX event_ports_by_port ON event_ports (port)

CREATE TRIGGER events_index_ports AFTER INSERT ON events BEGIN
    INSERT INTO event_ports (event, port) SELECT DISTINCT NEW.id, value FROM json_each(NEW.ports);
END

CREATE TRIGGER events_unindex_ports AFTER DELETE ON events BEGIN
    DELETE FROM event_ports WHERE event = OLD.id;
END

CREATE TRIGGER events_no_update BEFORE UPDATE ON events BEGIN
    SELECT RAISE(ABORT, 'the event log is append-only');
END

CREATE TRIGGER events_no_replace BEFORE INSERT ON events
WHEN NEW.id IN (SELECT id FROM events) BEGIN
    SELECT RAISE(ABORT, 'the event log is append-only');
END

CREATE TRIGGER events_no_early_delete BEFORE DELETE ON events
WHEN OLD.incident IN (SELECT id FROM incidents) BEGIN
    SELECT RAISE(ABORT, 'the event log is append-only while its incident is stored');
END"""


# `at` is null while a link still has that hardware. `a` and `b` are its ends.
_LINK_INVENTORY = """
CREATE TABLE links (
    id INTEGER PRIMARY KEY, since REAL, at REAL,
    a_identity TEXT, a_node TEXT, a_port TEXT, a_rack TEXT, a_role TEXT, a_device_firmware TEXT,
    a_vendor TEXT, a_part TEXT, a_serial TEXT, a_firmware TEXT, a_made TEXT,
    b_identity TEXT, b_node TEXT, b_port TEXT, b_rack TEXT, b_role TEXT, b_device_firmware TEXT,
    b_vendor TEXT, b_part TEXT, b_serial TEXT, b_firmware TEXT, b_made TEXT,
    tier TEXT, medium TEXT, speed_gbps REAL, length_m REAL, cable TEXT, installed REAL,
    replaced REAL
)

CREATE INDEX links_by_a ON links (a_identity)

CREATE INDEX links_by_b ON links (b_identity)

CREATE TABLE link_days (day INTEGER PRIMARY KEY, since REAL, at REAL, seconds BLOB)

CREATE TABLE link_measures (day INTEGER, name TEXT, at REAL, data BLOB, PRIMARY KEY (day, name))

CREATE INDEX events_by_type ON events (type, at)"""


def _create_tables(connection: Connection) -> None:
    _execute(connection, _FIRST_TABLES)


def _add_event_log(connection: Connection) -> None:
    """Create the log, and fill it with what the stored incidents and silences still show."""
    # Format 1 gained this table with no change of number, so a file may or may not have it.
    connection.execute("CREATE TABLE IF NOT EXISTS published (id INTEGER PRIMARY KEY, record TEXT)")
    _execute(connection, _EVENT_LOG)
    rows = []
    for table, entries in (("incidents", _incident_entries), ("silences", _silence_entries)):
        for (text,) in connection.execute(f"SELECT record FROM {table} ORDER BY id"):
            with suppress(*_DAMAGED):
                rows += [_event_row(entry) for entry in entries(json.loads(text))]
    connection.executemany(
        "INSERT INTO events (at, type, incident, ports, record) VALUES (?, ?, ?, ?, ?)",
        sorted(rows, key=lambda row: (row[0], row[1] == "merged")),  # A merge follows the opening.
    )


def _add_actions(connection: Connection) -> None:
    connection.execute(
        "CREATE TABLE actions (id INTEGER PRIMARY KEY, at REAL, live INTEGER, record TEXT)"
    )
    connection.execute("CREATE TABLE breaker (id INTEGER PRIMARY KEY, record TEXT)")


def _add_link_inventory(connection: Connection) -> None:
    _execute(connection, _LINK_INVENTORY)


def _incident_entries(incident: dict[str, Any]) -> Iterator[dict[str, Any]]:
    def entry(time: float, kind: str, by: str | None, text: str | None) -> dict[str, Any]:
        subject = {"incident": incident["id"], "ports": incident["ports"]}
        return {"time": time, "type": kind, "by": by, "text": text, **subject}

    summary = incident["findings"][0]["summary"]
    yield entry(incident["opened_at"], "opened", None, summary)
    if remark := incident.get("acknowledged"):
        yield entry(remark[0], "acknowledged", *remark[1:])
    if repair := incident.get("repair"):
        yield entry(repair[1][0], "repaired", *repair[1][1:])
    if other := incident.get("merged_into"):
        merged = entry(incident["resolved_at"], "merged", None, summary)
        yield merged | {"after": {"merged_into": other}}
        yield merged | {"incident": other, "after": {"absorbed": incident["id"]}}
    elif incident["resolved_at"] is not None:
        yield entry(incident["resolved_at"], "resolved", None, summary)


def _silence_entries(silence: dict[str, Any]) -> Iterator[dict[str, Any]]:
    time, by, comment = silence["remark"]
    yield {
        "time": time,
        "type": "silence_added",
        "incident": silence.get("incident"),
        "silence": silence["id"],
        "ports": [],
        "by": by,
        "text": comment,
        "after": {x: silence[x] for x in ("starts", "ends", "kinds", "nodes", "maintenance")},
    }


def _event_row(entry: dict[str, Any]) -> tuple[float, str, int | None, str, str]:
    identities = [
        f"{node}:{port}" if guid is None else f"{guid:#018x}:{number}"
        for node, port, guid, number, *_ in entry["ports"]
    ]
    texts = json.dumps(identities), json.dumps(entry)
    return float(entry["time"]), entry["type"], entry["incident"], *texts


def _checkpoint_format_2(arrays: Arrays) -> None:
    _time_repairs_by_port(arrays)
    update_arrays(arrays, "engine/(ports|journal|pricing)/.+", _with_port_types)


def _with_port_types(value: Any) -> Any:
    """Add a type to every port in a JSON value. Format 1 knew it only by the port's name."""
    match value:
        case [str(node), str(name), None | int(), None | int() as number, None | str()] if (
            not isinstance(number, bool)  # That would be a node, which also has five fields.
        ):
            return [*value, port_from_name(node, name).type]
        case list():
            return list(map(_with_port_types, value))
        case dict():
            return {key: _with_port_types(each) for key, each in value.items()}
    return value


def _time_repairs_by_port(arrays: Arrays) -> None:
    """Keep the progress of a repair's test, which was one number for all its ports."""

    def change(trials: dict[str, Any]) -> dict[str, Any]:
        for trial in trials.values():
            if "seconds" in trial:  # Port -1 stands for a repair that names no port.
                trial["loaded"] = dict.fromkeys(trial["healthy"] or ["-1"], trial.pop("seconds"))
        return trials

    update_arrays(arrays, "engine/repairs/trials", change)


# Each runs in a transaction of its own. The first makes format 1 out of an empty file.
DATABASE: list[Callable[[Connection], None]] = [
    _create_tables,
    _add_event_log,
    _add_actions,
    _add_link_inventory,
]

# Each changes the named arrays in place, as they are loaded. The first makes format 2 out of 1.
CHECKPOINT: list[Callable[[Arrays], None]] = [_checkpoint_format_2]
