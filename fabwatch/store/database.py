"""The SQLite file: one thread writes it, and each read has a connection of its own.

Rows wait in memory until a commit succeeds, so a full disk loses nothing while the daemon runs.
The file is in write-ahead log (WAL) mode, in which readers and the writer never block each other.
"""

import asyncio
import errno
import logging
import mmap
import os
import sqlite3
import tempfile
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any, NamedTuple

from fabwatch.model.state_codec import decode
from fabwatch.store import migrations
from fabwatch.store.folder import refuse_newer, set_aside
from fabwatch.util.errors import FabwatchError

_MAX_PENDING = 500_000
_DROPPABLE = ("link_events", "runs", "outbox")  # The only tables that can queue so many rows.
_COMMIT_TIMEOUT = 5.0  # Seconds. An alert waits no longer than this for a disk that hangs.
_LOSS = "past incidents, silences and unsent alerts are missing"
_BAD_ROW = (sqlite3.DataError, sqlite3.IntegrityError, sqlite3.ProgrammingError, OverflowError)
_DISK_ERRORS = tuple(f"SQLITE_{x}" for x in ("FULL", "IOERR", "CANTOPEN", "READONLY", "BUSY"))

_Columns = Mapping[str, object]
_Statement = tuple[str, Sequence[Any]]

log = logging.getLogger(__name__)


class Row(NamedTuple):
    table: str
    key: _Columns
    values: _Columns


class Reader:
    def __init__(self, path: Path, uri: str, image: bytes = b"") -> None:
        """Read the file at `uri` or, if it is only in another process's memory, its `image`."""
        self._path, self._read_uri, self._image = path, uri, image
        self._skipped: set[int] = set()  # Hashes of the undecodable rows that have been logged.

    def rows(self, query: str, *values: object) -> list[Any]:
        """Query what has been committed. It blocks only the calling thread, which may be any."""
        uri = self._read_uri
        try:
            with closing(_connect(uri)) as connection:
                if self._image:
                    connection.deserialize(self._image)
                return connection.execute(query, [_storable(x) for x in values]).fetchall()
        except sqlite3.Error as error:
            if uri != self._read_uri:  # The writer has just opened, and closed the copy in memory.
                return self.rows(query, *values)
            raise FabwatchError(f"cannot read {self._path}: {error}") from None

    def last(self, column: str, table: str) -> Any:
        return self.rows(f"SELECT max({column}) FROM {table}")[0][0]

    def records(self, kind: Any, query: str, *values: object) -> list[Any]:
        """Decode the query's one column, skipping the rows that cannot be decoded."""
        return [record for (record,) in self.decoded_rows(kind, query, *values)]

    def decoded_rows(self, kind: Any, query: str, *values: object) -> list[Any]:
        """Return the query's rows with the last column decoded, skipping those that cannot be."""
        found = []
        for *others, text in self.rows(query, *values):
            try:
                found.append((*others, decode(kind, text)))
            except (ValueError, TypeError):
                if hash(text) not in self._skipped:
                    self._skipped.add(hash(text))
                    log.warning(
                        "%s has a row that is damaged or comes from a newer fabwatch."
                        " It is skipped and left in place. It begins %.80r",
                        *(self._path, text),
                    )
        return found


class Database(Reader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder.absolute() / "fabwatch.db", "")
        self._thread = ThreadPoolExecutor(1, "database")
        self._writer: sqlite3.Connection | None = None
        self._memory_copy: sqlite3.Connection | None = None
        self._pending: dict[tuple[object, ...], _Statement] = {}
        self._appends: list[_Statement] = []
        self._appends_dequeued = self._appends_written = 0  # Counts since the start.
        self._lock = asyncio.Lock()
        self.error: str | None = None  # Why the last commit failed.
        if self._path.exists() and not self._path.stat().st_size:  # SQLite would treat it as new.
            set_aside(self._path, "it is empty", _LOSS)
        elif not self._path.exists() and (folder / "engine.npz").exists():
            log.error("%s is gone, though the folder has been used; %s", self._path, _LOSS)
        self._thread.submit(self._open).result()

    def write(self, table: str, key: _Columns, values: _Columns) -> None:
        """Queue a row, which replaces any with that key. With no key, it is appended."""
        row = {**key, **values}
        into = f"INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
        if key:
            self._enqueue((table, *key.values()), f"REPLACE {into}", [*row.values()])
        else:
            self._appends.append((f"INSERT {into}", [*row.values()]))

    def remove(self, table: str, key: _Columns) -> None:
        where = " AND ".join(f"{column} = ?" for column in key)
        self._enqueue((table, *key.values()), f"DELETE FROM {table} WHERE {where}", [*key.values()])

    def remove_where(self, table: str, condition: str, *values: object) -> None:
        self._enqueue((table, condition), f"DELETE FROM {table} WHERE {condition}", values)

    async def commit(self) -> None:
        """Write everything that is queued, in one transaction. A failure only sets `error`."""
        async with self.transaction():
            pass

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        """Hold back every other commit until the block ends, and then commit."""
        async with self._lock:
            yield
            if not (self._pending or self._appends or self.error):
                return
            sent, appends = dict(self._pending), list(self._appends)
            work = self._thread.submit(
                self._write, [*sent.values()], appends, self._appends_dequeued
            )
            try:
                async with asyncio.timeout(_COMMIT_TIMEOUT):
                    await asyncio.wrap_future(work)
            except (sqlite3.Error, OSError, FabwatchError) as error:
                reason = getattr(error, "strerror", None) or str(error)
                self.error = f"cannot write {self._path}: {reason or 'the disk does not answer'}"
                return
            self.error = None
            self._pending = {x: y for x, y in self._pending.items() if sent.get(x) is not y}
            del self._appends[: len(appends)]
            self._appends_dequeued += len(appends)

    def reader(self) -> Reader:
        """Return a reader that can be sent to another process."""
        if "mode=memory" not in (uri := self._read_uri):
            return Reader(self._path, uri)
        with closing(_connect(uri)) as connection:
            if uri != self._read_uri:  # The writer has just opened, and closed the copy.
                return self.reader()
            image = connection.serialize()
        # Two bytes of the header may ask for a write-ahead log, which needs a file.
        return Reader(self._path, ":memory:", image[:18] + b"\1\1" + image[20:])

    def close(self) -> None:
        for connection in filter(None, (self._writer, self._memory_copy)):
            self._thread.submit(connection.close)
        self._thread.shutdown()

    def _enqueue(self, key: tuple[object, ...], statement: str, values: Sequence[Any]) -> None:
        self._pending.pop(key, None)
        self._pending[key] = statement, values
        if len(self._pending) > _MAX_PENDING:
            droppable = (x for x in self._pending if x[0] in _DROPPABLE)
            for oldest in sorted(droppable, key=lambda x: x[0] == "outbox")[: _MAX_PENDING // 10]:
                del self._pending[oldest]
            log.error("too many rows are waiting to go into %s; the oldest are dropped", self._path)

    def _open(self) -> None:
        try:
            try:
                self._open_writer()
            except _DamagedError as error:
                set_aside(self._path, error, _LOSS)
                self._open_writer()
        except sqlite3.OperationalError as error:
            self.error = f"cannot write {self._path}: {error}"
            try:
                self._open_read_only()
            except (sqlite3.Error, _DamagedError):  # Going on would give out stored ids again.
                raise FabwatchError(
                    f"cannot open {self._path}: {error}. Its data has not been changed."
                    " Check the folder's permissions and free space, and start again"
                ) from None

    def _open_writer(self) -> sqlite3.Connection:
        if self._writer is None:
            connection = _connect(self._path.as_uri())
            try:
                if self._read_uri:  # Each commit retries, so fail at once if the file is locked.
                    connection.executescript("PRAGMA busy_timeout = 0; BEGIN EXCLUSIVE; ROLLBACK;")
                version = _check(connection, self._path)
                mode = "WAL" if _supports_wal(self._path.parent) else "DELETE"
                connection.executescript(
                    f"PRAGMA journal_mode = {mode}; PRAGMA synchronous = FULL;"
                    # A short log leaves the room on a small disk to the data.
                    "PRAGMA wal_autocheckpoint = 64; PRAGMA journal_size_limit = 1000000;"
                )
                # SQLite opens a file that it cannot write as read-only, and never tries again.
                connection.executescript("BEGIN; PRAGMA user_version = 0; ROLLBACK;")
                _migrate(connection, self._path, version)
            except BaseException:
                connection.close()
                raise
            self._writer, self._read_uri = connection, f"{self._path.as_uri()}?mode=ro"
            if self._memory_copy:
                self._memory_copy.close()
        return self._writer

    def _open_read_only(self) -> None:
        """Serve reads while the disk is full or read-only. Each commit tries the writer again.

        A file that needs a migration is left as it is, and a copy of it is migrated in memory.
        """
        logs = (Path(f"{self._path}-{suffix}") for suffix in ("wal", "journal"))
        is_whole = not any(path.exists() and path.stat().st_size for path in logs)
        uri = self._path.as_uri() + ("?immutable=1" if is_whole else "?mode=rw")
        with closing(_connect(uri if self._path.exists() else ":memory:")) as source:
            if os.access(self._path, os.W_OK):  # A full disk has no room for WAL's shared index.
                source.execute("PRAGMA locking_mode = EXCLUSIVE")
            version = _check(source, self._path)
            if is_whole and version == len(migrations.DATABASE):
                self._read_uri = uri
                return
            self._read_uri = f"file:{uuid.uuid4().hex}?mode=memory&cache=shared"
            self._memory_copy = _connect(self._read_uri)
            source.backup(self._memory_copy)
        _migrate(self._memory_copy, self._path, version)

    def _write(self, statements: list[_Statement], appends: list[_Statement], first: int) -> None:
        with self._open_writer() as connection:
            self._path.stat()  # In WAL mode, SQLite would go on writing to a deleted file.
            # Wait for another program's lock once, and not again in every step.
            wait = 0 if self.error else _COMMIT_TIMEOUT
            connection.execute(f"PRAGMA busy_timeout = {wait * 1000:.0f}")
            connection.execute("BEGIN")
            # A commit that timed out may have succeeded since, so skip what it appended.
            for statement, values in (*appends[self._appends_written - first :], *statements):
                try:
                    connection.execute(statement, [_storable(each) for each in values])
                except _BAD_ROW as error:  # It would fail every commit from now on.
                    log.error("dropped a row that cannot be stored: %s: %s", statement, error)
        self._appends_written = first + len(appends)


class _DamagedError(FabwatchError):
    """The file is not a sound database of fabwatch's."""


def _connect(uri: str) -> sqlite3.Connection:
    connection = sqlite3.connect(uri, isolation_level=None, uri=True)
    # By default, one cell that is not UTF-8 fails the whole query.
    connection.text_factory = lambda data: data.decode(errors="replace")
    return connection


def _check(connection: sqlite3.Connection, path: Path) -> int:
    """Return the file's format, after checking that it is sound and not too new."""
    try:
        version: int = connection.execute("PRAGMA user_version").fetchone()[0]
        refuse_newer(path, version, len(migrations.DATABASE))
        if (verdict := connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise _DamagedError(verdict.splitlines()[-1])
        if version <= 0 and connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise _DamagedError("it was not made by fabwatch")
    except sqlite3.OperationalError:  # The disk or a lock is at fault, not the file.
        raise
    except sqlite3.DatabaseError as error:
        raise _DamagedError(str(error)) from None
    return version


def _migrate(connection: sqlite3.Connection, path: Path, version: int) -> None:
    for number, migration in enumerate(migrations.DATABASE[version:], version + 1):
        try:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                migration(connection)
                connection.execute(f"PRAGMA user_version = {number}")
        except Exception as error:
            if getattr(error, "sqlite_errorname", "").startswith(_DISK_ERRORS):
                raise
            raise FabwatchError(
                f"cannot upgrade {path} to format {number}: {error}. The file is still whole,"
                f" in format {number - 1}. Keep it, and report this as a bug in fabwatch"
            ) from error


def _supports_wal(folder: Path) -> bool:
    """Whether files in the folder can be memory-mapped. Some FUSE file systems refuse that."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(1)
            mmap.mmap(file.fileno(), 1).close()
    except OSError as error:
        if error.errno in (errno.ENODEV, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            log.warning("%s does not support mmap, so a slow query can delay an alert", folder)
            return False
    return True


def _storable(value: object) -> object:
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
