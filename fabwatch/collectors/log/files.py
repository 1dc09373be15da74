"""Reads what has been added to the files that match a pattern. It blocks."""

import os
import re
import stat
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from fabwatch.collectors.log.reader import Progress, Written, group_ids, user_ids
from fabwatch.collectors.log.rotation import (
    TAIL,
    Descriptor,
    LogFile,
    Position,
    find,
    is_same_start,
    match,
)
from fabwatch.formats.logs.scanner import CHUNK_BYTES
from fabwatch.util.units import MINUTE

_MAX_HISTORY = 64 << 20  # Bytes of one file, at the first start.
_MAX_OPEN = 100
_MAX_MISSING = 1000  # Positions whose files have gone. They may be back, as after an NFS outage.
_SETTLED = MINUTE  # A rotated file that has not changed for this long has lost its writer.
_END = 1 << 62
_JOB_OUTPUT = re.compile(r"slurm-[^/]*\.(out|err)$")
_UPTIME = re.compile(rb"^(?:(?:<\d+>)?\[ *(\d{1,9}\.\d+)\]|\d+,\d+,(\d{1,18}),)", re.MULTILINE)

Pieces = Iterator[tuple[Written, bytes]]


class FileReader:
    def __init__(self, pattern: Path, trusted: Sequence[str | int], job_output: bool) -> None:
        self._pattern, self._job_output = pattern, job_output
        self._users = {0, os.geteuid(), *user_ids(trusted)}
        self._groups = {0, os.getegid(), *group_ids(trusted)}
        # The latest logs stay open, since they may be moved to another folder or deleted.
        self._held: list[LogFile] = []
        self.positions: tuple[Position, ...] | None = None  # None before the first start.

    def read(self, progress: Progress, seconds: float, history_since: float) -> Pieces:
        """Yield whole lines for about this long. Positions move when the last has been taken."""
        before = self.positions or ()
        files, progress.errors = find(self._pattern, {x.log for x in before})
        files += self._moved_away(files)
        for file in files:
            if file.link_owner is not None and file.link_owner not in self._users:
                file.error = "a link that a user made"  # It may lead to a file that is not theirs.
        found = match(files, before)
        taken = set(found.values())
        missing = [x for x in before if x not in taken and x.head]
        progress.gaps = [f"{x.log} was truncated or removed" for x in missing if x.is_live]
        self._add_new(files, found, history_since)
        for file, position in found.items():
            is_live = not file.is_rotated
            found[file] = position._replace(log=file.log, inode=file.status.st_ino, is_live=is_live)
        deadline, has_moved = time.monotonic() + seconds, False
        for file in self._in_order(found):
            if found[file].stamp != file.stamp and file.error is None:
                progress.is_behind |= has_moved and time.monotonic() > deadline
                if progress.is_behind:
                    break
                offset = found[file].offset
                with file.noting_errors(), file.open() as opened:
                    yield from self._read_file(file, opened, found, progress, deadline)
                has_moved |= found[file].offset > offset
        self._keep(files, found, missing)
        self._hold(files, found)
        self._report(files, found, progress)

    def close(self) -> None:
        self._held = []

    def _is_job(self, file: LogFile) -> bool:
        status = file.status
        return bool(
            self._job_output
            or _JOB_OUTPUT.match(file.log, file.log.rfind("/") + 1)
            or status.st_uid not in self._users
            or status.st_mode & stat.S_IWOTH
            or (status.st_mode & stat.S_IWGRP and status.st_gid not in self._groups)
        )

    def _moved_away(self, files: Sequence[LogFile]) -> list[LogFile]:
        listed = {(x.status.st_dev, x.status.st_ino) for x in files}
        moved = []
        for file in self._held:
            if (file.status.st_dev, file.status.st_ino) not in listed:
                assert file.descriptor is not None
                with file.noting_errors():
                    status = os.fstat(file.descriptor.number)
                    moved.append(replace(file, status=status, error=None))
        return moved

    def _add_new(
        self, files: Sequence[LogFile], found: dict[LogFile, Position], history_since: float
    ) -> None:
        """Give a position to each file that has none, unless it is a copy of another."""
        heads: dict[str, list[str]] = {}
        for file in files:
            if file in found or not file.is_rotated:
                # A file that was compressed and removed since the listing has only its position's.
                head = file.head or (found[file].head if file in found else "")
                heads.setdefault(file.log, []).append(head)
        for file in sorted((x for x in files if x not in found), key=lambda x: x.is_compressed):
            others = heads.setdefault(file.log, [])
            is_copy = file.is_rotated and any(is_same_start(file.head, x) for x in others)
            new, size = Position(file.log, file.status.st_ino, file.head), file.status.st_size
            if self.positions is None:
                is_old = file.status.st_mtime < history_since or is_copy
                start = size if is_old else max(size - _MAX_HISTORY, 0)
                found[file] = new._replace(offset=start, history=size)
                if file.is_compressed:
                    found[file] = new._replace(offset=_END, stamp=file.stamp)
            elif not file.is_rotated or (file.head and not is_copy):
                found[file] = new
            others.append(file.head)

    def _in_order(self, found: dict[LogFile, Position]) -> list[LogFile]:
        """Put each log's files oldest first. A log with a storm, or a job's, starves no other."""
        backlog: dict[str, int] = {}
        for file, position in found.items():
            unread = max(file.status.st_size - position.offset, 0)
            backlog[file.log] = backlog.get(file.log, 0) + unread
        return sorted(
            found,
            key=lambda x: (
                (self._is_job(x), backlog[x.log], x.log),
                (
                    not x.is_rotated,
                    found[x].offset == 0,
                    x.status.st_mtime_ns,
                    x.status.st_ctime_ns,
                ),
            ),
        )

    def _read_file(
        self,
        file: LogFile,
        opened: IO[bytes],
        found: dict[LogFile, Position],
        progress: Progress,
        deadline: float,
    ) -> Pieces:
        position, modified = found[file], file.status.st_mtime
        is_settled = file.is_compressed or (file.is_rotated and time.time() - modified > _SETTLED)
        uptime = None if file.is_compressed else _last_uptime(opened, file.status.st_size)
        written = Written(file.log, modified, position.modified, uptime, self._is_job(file))
        offset = max(position.offset, file.start)
        opened.seek(max(offset - TAIL, 0))
        tail, rest = opened.read(min(offset, TAIL)), b""
        is_short = len(tail) < min(offset, TAIL)
        is_checked = not (is_short or file.is_compressed) and offset == position.offset
        if is_checked and position.tail not in (None, zlib.crc32(tail)):
            return
        while not is_short:
            # What comes after the listing waits, since the file's time then would be too early.
            end = position.history if offset + len(rest) < position.history else None
            end = end or (_END if file.is_compressed else file.status.st_size)
            more = opened.read(max(min(end - offset - len(rest), CHUNK_BYTES), 0))
            if not file.is_compressed and not _is_unchanged(file, opened):
                return  # It was truncated during the read.
            block = rest + more
            cut = block.rfind(b"\n") + 1
            if not cut and (len(block) > 2 * CHUNK_BYTES or (is_settled and not more)):
                cut = len(block)
            data, rest = block[:cut], block[cut:]
            if data:
                is_history = offset + cut <= position.history
                yield written._replace(is_history=is_history), data + b"\n" * (not more)
            offset, tail = offset + cut, (tail + data)[-TAIL:]
            head = max(position.head, file.head, key=len)
            found[file] = position._replace(head=head, offset=offset, tail=zlib.crc32(tail))
            if not more:
                break
            has_more = file.is_compressed or offset + len(rest) < file.status.st_size
            if data and has_more and time.monotonic() > deadline:
                progress.is_behind = True
                return
        stamp = () if rest and file.is_rotated else file.stamp  # Its last line may never end.
        found[file] = found[file]._replace(stamp=stamp, modified=modified)

    def _keep(
        self, files: Sequence[LogFile], found: dict[LogFile, Position], missing: list[Position]
    ) -> None:
        live = {x.log for x in files if not x.is_rotated and x.error is None}
        kept = [
            x._replace(is_replaced=file.is_rotated and (x.is_replaced or x.log in live))
            for file, x in found.items()
        ]
        kept += [
            x._replace(is_live=False, is_replaced=x.is_replaced or x.log in live, stamp=())
            for x in missing[: _MAX_MISSING if files else None]
        ]
        self.positions = tuple(kept)

    def _hold(self, files: Sequence[LogFile], found: dict[LogFile, Position]) -> None:
        held: list[LogFile] = []
        for file in sorted(files, key=lambda x: -x.status.st_mtime):
            is_unread = file in found and found[file].stamp != file.stamp
            is_busy = is_unread or time.time() - file.status.st_ctime < _SETTLED
            # On NFS, a user could not remove a folder with an open file in it.
            is_fit = not (file.is_compressed or self._is_job(file)) and file.error is None
            if is_fit and (is_busy or not file.is_rotated) and len(held) < _MAX_OPEN:
                with file.noting_errors(), file.open() as opened:
                    held.append(replace(file, descriptor=Descriptor(opened), is_rotated=True))
        self._held = held

    def _report(
        self, files: Sequence[LogFile], found: dict[LogFile, Position], progress: Progress
    ) -> None:
        logs = [x for x in files if not x.is_rotated]
        progress.files, progress.job_files = len(logs), sum(map(self._is_job, logs))
        progress.files += len(progress.errors)
        for file in files:
            position = found.get(file)
            is_unread = bool(position and position.head and position.offset < file.status.st_size)
            if file.error and (file.is_named or is_unread):
                progress.errors[file.path] = file.error
                progress.files += file.is_rotated
                if (file.link_owner or file.status.st_uid) not in self._users:
                    progress.users_errors.add(file.path)


def _is_unchanged(file: LogFile, opened: IO[bytes]) -> bool:
    return os.pread(opened.fileno(), len(file.head) // 2, file.start).hex() == file.head


def _last_uptime(opened: IO[bytes], size: int) -> float | None:
    """Return the uptime of the last line, in a file of dmesg's or /dev/kmsg's lines."""
    start = max(size - 4096, 0)
    if found := _UPTIME.findall(os.pread(opened.fileno(), size - start, start)):
        seconds, microseconds = found[-1]
        return float(seconds) if seconds else int(microseconds) / 1e6
    return None
