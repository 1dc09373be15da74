"""Finds a log's files, and tells which of them holds the text that was being read.

Rotation renames, copies and compresses files, and inodes are reused. So a position belongs to a
file's content, which is known by its first bytes and by those before the position.
"""

import bz2
import gzip
import lzma
import os
import re
import stat
import weakref
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from glob import glob, has_magic
from pathlib import Path
from typing import IO, Any, NamedTuple

from fabwatch.util.errors import SourceError

MAX_FILES = 20_000
TAIL = 256  # Bytes before a position that must not have changed.
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)

_HEAD = 256  # Bytes. Most logs have a time in their first line.
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# What logrotate and its like add to a name: a number or a date, and then a compressor's suffix.
_ROTATED = re.compile(
    r"(?P<stem>.+?)(\.\d+|[-_.]\d{4}-?\d\d-?\d\d[-_.T\d]*?|\.old|\.bak)?"
    r"(?P<extension>\.log)?(?P<packed>\.gz|\.bz2|\.xz|\.zst)?",
    re.DOTALL,
)


class Position(NamedTuple):
    """How far one file's content has been read."""

    log: str  # The path to which it was written.
    inode: int
    head: str = ""  # Its first bytes, in hex.
    offset: int = 0
    tail: int | None = None  # The checksum of the bytes before the offset.
    history: int = 0  # The bytes before this were there at the first start.
    stamp: tuple[int, ...] = ()  # The file's, when it was last read to its end.
    modified: float = 0  # The file's time then. What follows the offset was written later.
    is_live: bool = False  # It was last seen under the log's own name.
    is_replaced: bool = False  # Other content has been seen under that name since.


class Descriptor:
    """An open file, which closes when its last user lets go. That may be an abandoned thread."""

    def __init__(self, file: IO[bytes]) -> None:
        self.number = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.number)


@dataclass(eq=False)
class LogFile:
    path: str
    log: str  # The path that it had before it was rotated.
    status: os.stat_result
    is_rotated: bool
    is_named: bool = True  # The pattern matches it, and not only the log that it was rotated from.
    link_owner: int | None = None  # If it is a symbolic link.
    descriptor: Descriptor | None = None  # If it is open, and has no name that can be found.
    head: str = ""
    start: int = 0  # Where the head is.
    error: str | None = None

    @property
    def is_compressed(self) -> bool:
        return self.is_rotated and self.path.endswith(tuple(_OPENERS))

    @property
    def stamp(self) -> tuple[int, ...]:
        # A change of mode shows only in ctime. So does a rename, which is no cause to unzip again.
        changed = 0 if self.is_compressed else self.status.st_ctime_ns
        return self.status.st_ino, self.status.st_size, self.status.st_mtime_ns, changed

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if not stat.S_ISREG(self.status.st_mode):
            raise OSError("not a regular file")
        if self.descriptor is None:  # A FIFO may have taken its place, and must not block.
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        else:
            descriptor = os.dup(self.descriptor.number)
        with os.fdopen(descriptor, "rb", buffering=0) as file:
            if not os.path.samestat(os.fstat(descriptor), self.status):
                raise FileNotFoundError
            yield _OPENERS[Path(self.path).suffix](file) if self.is_compressed else file

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:  # It is being rotated, and the next sweep will find it.
            self.error = ""
        except READ_ERRORS as error:
            self.error = getattr(error, "strerror", None) or str(error)

    def read_head(self, file: IO[bytes]) -> tuple[int, str]:
        """Return the first bytes and their offset. Truncation under a writer leaves NULs first."""
        start = 0
        if not self.is_compressed:
            with suppress(OSError):  # It has no data.
                start = os.lseek(file.fileno(), 0, os.SEEK_DATA)
        file.seek(start)
        while (block := file.read(4096)) and not block.strip(b"\0"):
            start += len(block)
        head = block.lstrip(b"\0")
        start += len(block) - len(head)
        return start, (head + file.read(max(_HEAD - len(head), 0)))[:_HEAD].hex()

    def continues(self, position: Position) -> bool:
        """Whether this holds the content that was being read."""
        if self.is_rotated and (self.is_compressed or self.status.st_size < position.offset):
            # A copy lacks what was written between the copying and the truncation.
            return is_same_start(self.head, position.head)
        if not self.head.startswith(position.head):
            return False
        if position.tail is not None:
            with self.noting_errors(), self.open() as file:
                file.seek(max(position.offset - TAIL, 0))
                return zlib.crc32(file.read(min(position.offset, TAIL))) == position.tail
        return True


def is_same_start(head: str, other: str) -> bool:
    return bool(head and other) and (head.startswith(other) or other.startswith(head))


def find(pattern: Path, known: Collection[str]) -> tuple[list[LogFile], dict[str, str]]:
    """List the files that match, with their rotated copies, and the paths that cannot be read."""
    files, errors = [], {}
    parent, is_pattern = str(pattern.parent), has_magic(pattern.name)
    is_one_folder = not has_magic(parent) or pattern.parent.is_dir()
    for folder in [parent] if is_one_folder else sorted(glob(parent + os.sep)):  # noqa: PTH207
        try:
            names = set(os.listdir(folder))  # noqa: PTH208
        except OSError as error:
            names = set() if is_pattern else {pattern.name}  # It may be reachable all the same.
            if is_pattern and (is_one_folder or not isinstance(error, FileNotFoundError)):
                errors[folder] = str(error.strerror)
        for name in sorted(names):
            path = os.path.join(folder, name)  # noqa: PTH118
            is_named = _matches(name, pattern.name)
            log = _rotated_from(name, pattern.name)
            full = log and path.removesuffix(name) + log
            if is_named and not (log in names or full in known or name.endswith(tuple(_OPENERS))):
                full = None  # Such as 10.0.0.1, with no file 10.0.0.
            if not (is_named or full) or name.endswith(".zst"):
                continue
            try:
                link = os.lstat(path)
                status = Path(path).stat() if stat.S_ISLNK(link.st_mode) else link
            except OSError as error:
                if is_named and not isinstance(error, FileNotFoundError):
                    errors[path] = str(error.strerror)
                continue
            if not (stat.S_ISDIR(status.st_mode) and (is_pattern or full)):
                owner = link.st_uid if stat.S_ISLNK(link.st_mode) else None
                is_rotated = bool(full) or name.endswith(tuple(_OPENERS))
                files.append(LogFile(path, full or path, status, is_rotated, is_named, owner))
            if len(files) > MAX_FILES:
                raise SourceError(f"{pattern} matches over {MAX_FILES:,} files; narrow it")
    # A file with two names is read once, and by its own name if a link has the other.
    files.sort(key=lambda x: (x.link_owner is None, not x.is_rotated))
    return list({(x.status.st_dev, x.status.st_ino): x for x in files}.values()), errors


def _matches(name: str, pattern: str) -> bool:
    is_hidden = name.startswith(".") and not pattern.startswith(".")  # As rsync's copies are.
    return name == pattern or (fnmatchcase(name, pattern) and not is_hidden)


def _rotated_from(name: str, pattern: str) -> str | None:
    """Return the name of the log that this would be a rotated copy of."""
    parts = _ROTATED.fullmatch(name)
    assert parts
    log = parts["stem"] + (parts["extension"] or "")
    return log if log != name and _matches(log, pattern) else None


def match(files: Sequence[LogFile], positions: Sequence[Position]) -> dict[LogFile, Position]:
    """Read the head of each changed file, and give each position to the file that continues it."""
    found: dict[LogFile, Position] = {}
    unchanged = {x.stamp: x for x in positions}
    # A copy goes first. If it has the log's text, the log then has the same or was truncated.
    for file in sorted(files, key=lambda x: not x.is_rotated):
        if position := unchanged.pop(file.stamp, None):
            found[file], file.head = position, position.head
        elif file.error is None:
            with file.noting_errors(), file.open() as opened:
                file.start, file.head = file.read_head(opened)
    taken = set(found.values())
    free = sorted((x for x in positions if x not in taken), key=lambda x: -x.offset)
    by_inode: dict[int, list[Position]] = {}
    for position in free:
        by_inode.setdefault(position.inode, []).append(position)

    def claim(file: LogFile, candidates: Sequence[Position]) -> None:
        for each in candidates:
            is_stale = each.is_replaced and file.path == each.log and not file.is_rotated
            if file in found or each in taken or is_stale:
                continue
            if file.error is not None or file.continues(each):
                found[file] = each
                taken.add(each)

    for file in files:
        if file.descriptor is None:
            claim(file, by_inode.get(file.status.st_ino, ()))
    free = [x for x in free if x.head and x not in taken]
    for file in sorted(files, key=_preference):
        if file.head and file.error is None and file not in found:
            claim(file, [x for x in free if x.log == file.log])
            claim(file, free if file.is_rotated else ())
    return found


def _preference(file: LogFile) -> tuple[bool, bool, bool]:
    """Order the files that have the same content. The first is the one that may still grow."""
    return file.is_rotated, file.descriptor is None, file.is_compressed
