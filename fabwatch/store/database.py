"""SQLite, written behind: rows wait in memory until a commit succeeds, as on a full disk."""

import asyncio
import logging
import sqlite3
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fabwatch.model.state_codec import decode
from fabwatch.store.folder import newer, set_aside
from fabwatch.util.errors import FabwatchError

FORMAT = 1

# Each table's key is its first columns, and `at` is the time by which its rows are pruned.
_SCHEMA = """
CREATE TABLE incidents (
    id INTEGER PRIMARY KEY, key TEXT, began_at REAL, at REAL, resolved INTEGER,
    json TEXT, record TEXT
);
CREATE INDEX incidents_by_time ON incidents (resolved, at);
CREATE INDEX incidents_by_key ON incidents (key);
CREATE TABLE link_events (link TEXT, at REAL, json TEXT, PRIMARY KEY (link, at));
CREATE INDEX link_events_by_time ON link_events (at);
CREATE TABLE runs (
    job TEXT, start REAL, alias TEXT, title TEXT, at REAL, json TEXT, PRIMARY KEY (job, start)
);
CREATE INDEX runs_by_alias ON runs (alias);
CREATE INDEX runs_by_title ON runs (title);
CREATE INDEX runs_by_time ON runs (at);
CREATE TABLE totals (at REAL PRIMARY KEY, json TEXT);
CREATE TABLE silences (id INTEGER PRIMARY KEY, at REAL, record TEXT);
CREATE TABLE outbox (
    receiver TEXT, place INTEGER, at REAL, record TEXT, PRIMARY KEY (receiver, place)
);
CREATE TABLE told (
    receiver TEXT, incident INTEGER, severity TEXT, acknowledged INTEGER,
    PRIMARY KEY (receiver, incident)
);
"""
# A file of this format may lack it, and must open on a full disk, so a write adds it.
_PUBLISHED = "CREATE TABLE IF NOT EXISTS published (id INTEGER PRIMARY KEY, record TEXT)"
_KEYS = {
    "incidents": ("id",),
    "link_events": ("link", "at"),
    "runs": ("job", "start"),
    "totals": ("at",),
    "silences": ("id",),
    "outbox": ("receiver", "place"),
    "told": ("receiver", "incident"),
    "published": ("id",),
}
_MAX_WAITING = 500_000
_PATIENCE = 5.0  # Seconds. An alert waits no longer for a disk that hangs.
_LOSS = "past incidents, silences and unsent alerts are missing"
_BAD_ROW = (sqlite3.DataError, sqlite3.IntegrityError, sqlite3.ProgrammingError, OverflowError)

Row = tuple[str, tuple[object, ...]]  # With its table.
_Statement = tuple[str, Sequence[Any]]

log = logging.getLogger(__name__)


class Database:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "fabwatch.db"
        self._thread = ThreadPoolExecutor(1, "database")
        self._connection: sqlite3.Connection | None = None
        self._waiting: dict[tuple[object, ...], _Statement] = {}
        self._lock = asyncio.Lock()
        self.trouble: str | None = None
        if self._path.exists() and not self._path.stat().st_size:  # SQLite takes that for new.
            set_aside(self._path, "it is empty", _LOSS)
        elif not self._path.exists() and (folder / "engine.npz").exists():
            log.error("%s is gone, though the folder has been used; %s", self._path, _LOSS)
        existed = self._path.exists()
        try:
            self._thread.submit(self._open).result()
        except sqlite3.OperationalError as error:
            if existed and self._connection is None:  # Going on would give its ids out again.
                raise FabwatchError(f"cannot read {self._path}: {error}") from None
            self.trouble = f"cannot write {self._path}: {error}"

    def put(self, table: str, *row: object) -> None:
        marks = ", ".join("?" * len(row))
        self._wait(
            (table, *row[: len(_KEYS[table])]), f"REPLACE INTO {table} VALUES ({marks})", row
        )

    def delete(self, table: str, *key: object) -> None:
        where = " AND ".join(f"{column} = ?" for column in _KEYS[table])
        self._wait((table, *key), f"DELETE FROM {table} WHERE {where}", key)

    def delete_where(self, table: str, condition: str, *values: object) -> None:
        self._wait((table, condition), f"DELETE FROM {table} WHERE {condition}", values)

    async def commit(self) -> None:
        """Everything that waits, in one transaction. It never raises: see `trouble`."""
        async with self.transaction():
            pass

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        """No one commits until it ends, and then it does."""
        async with self._lock:
            yield
            if not self._waiting:
                return
            sent = dict(self._waiting)
            try:
                async with asyncio.timeout(_PATIENCE):
                    await asyncio.wrap_future(self._thread.submit(self._write, list(sent.values())))
            except (sqlite3.Error, OSError) as error:
                reason = str(error) or "the disk does not answer"
                self.trouble = f"cannot write {self._path}: {reason}"
                return
            self.trouble = None
            self._waiting = {x: y for x, y in self._waiting.items() if sent.get(x) is not y}

    def rows(self, query: str, *values: object) -> list[Any]:
        """What has been committed. It blocks, and any thread may ask."""
        try:
            return self._thread.submit(self._read, query, values).result()
        except sqlite3.Error as error:
            raise FabwatchError(f"cannot read {self._path}: {error}") from None

    def last(self, column: str, table: str) -> Any:
        return next((value for (value,) in self.rows(f"SELECT max({column}) FROM {table}")), None)

    def records(self, kind: Any, query: str, *values: object) -> list[Any]:
        """The query's one column, decoded. SQLite cannot tell if the text in a cell is damaged."""
        try:
            return [decode(kind, text) for (text,) in self.rows(query, *values)]
        except (ValueError, TypeError):
            raise FabwatchError(f"{self._path} holds a damaged row; move the file aside") from None

    def close(self) -> None:
        if self._connection:
            self._thread.submit(self._connection.close)
        self._thread.shutdown()

    def _wait(self, key: tuple[object, ...], statement: str, values: Sequence[Any]) -> None:
        self._waiting.pop(key, None)
        self._waiting[key] = statement, values
        if len(self._waiting) > _MAX_WAITING:
            # Only these can be so many, and an incident, an alert or a silence matters more.
            many = (x for x in self._waiting if x[0] in ("link_events", "runs", "outbox"))
            for oldest in sorted(many, key=lambda x: x[0] == "outbox")[: _MAX_WAITING // 10]:
                del self._waiting[oldest]
            log.error("too many rows wait for %s: the oldest are dropped", self._path)

    def _open(self) -> None:
        try:
            self._connect()
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError as error:
            set_aside(self._path, error, _LOSS)
            self._connect()

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            connection = sqlite3.connect(self._path, isolation_level=None)
            try:
                _prepare(connection, self._path)
            except BaseException:
                connection.close()
                raise
            self._connection = connection
        return self._connection

    def _write(self, statements: list[_Statement]) -> None:
        with self._connect() as connection:
            connection.execute("BEGIN")
            connection.execute(_PUBLISHED)
            for statement, values in statements:
                try:
                    connection.execute(statement, [_storable(each) for each in values])
                except _BAD_ROW as error:  # It would fail every commit from now on.
                    log.error("dropped a row that cannot be stored: %s: %s", statement, error)

    def _read(self, query: str, values: Sequence[Any]) -> list[Any]:
        if self._connection is None:
            return []
        return self._connection.execute(query, [_storable(each) for each in values]).fetchall()


def _prepare(connection: sqlite3.Connection, path: Path) -> None:
    # A rollback journal needs no space to be read, and lets other programs read the file too.
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > FORMAT:
        raise newer(path, version, FORMAT)
    if (verdict := connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
        raise sqlite3.DatabaseError(verdict.splitlines()[-1])
    if version == 0:
        if connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise sqlite3.DatabaseError("it is not fabwatch's")
        connection.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version = {FORMAT}; COMMIT;")


def _storable(value: object) -> object:
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
