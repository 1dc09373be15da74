"""What the readers of files and of the journal give the collector."""

import grp
import pwd
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple


class Written(NamedTuple):
    """What is known about a piece of a log, apart from its text."""

    log: str
    by: float  # It was written no later than this.
    after: float = 0  # And no earlier than this.
    last_uptime: float | None = None  # The kernel's uptime at `by`, if the log gives it.
    is_job: bool = False
    is_history: bool = False  # It was there at the first start.


@dataclass(slots=True)
class Progress:
    """What a sweep found, apart from lines."""

    files: int | None = None
    job_files: int = 0
    errors: dict[str, str] = field(default_factory=dict)  # By path.
    users_errors: set[str] = field(default_factory=set)  # The paths among them that users own.
    is_behind: bool = False
    gaps: list[str] = field(default_factory=list)  # Where lines may have been lost.


def user_ids(users: Sequence[str | int]) -> set[int]:
    """Return the ids of those users that this host has."""
    ids = {x for x in users if isinstance(x, int)}
    for name in users:
        with suppress(KeyError):
            ids.add(pwd.getpwnam(str(name)).pw_uid)
    return ids


def group_ids(users: Sequence[str | int]) -> set[int]:
    """Return the ids of the groups that are named after these users."""
    ids = set()
    for name in users:
        with suppress(KeyError):
            ids.add(grp.getgrnam(str(name)).gr_gid)
    return ids
