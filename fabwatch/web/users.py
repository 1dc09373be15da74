"""Users, their roles, and the name that a write is recorded under."""

from dataclasses import dataclass
from enum import Enum
from functools import total_ordering

from fabwatch.model.actions import AUTOMATIC
from fabwatch.util.errors import FabwatchError

SHARED = "token"  # The name of whoever holds the daemon's own token.


class ForbiddenError(FabwatchError):
    """The request is refused, and a token is not what it lacks."""


@total_ordering
class Role(Enum):
    """Each role may do all that those before it may."""

    VIEWER = "viewer"
    OPERATOR = "operator"
    ADMIN = "admin"

    def __lt__(self, other: "Role") -> bool:
        return list(Role).index(self) < list(Role).index(other)


@dataclass(frozen=True, slots=True)
class User:
    name: str
    role: Role
    is_alone: bool = False  # It is the shared token, and the daemon has no named users.

    def author(self, by: str | None) -> str:
        """The shared token may give a name. The mark comes first, where no cut can remove it."""
        return f"{SHARED}:{by}" if by and self.name == SHARED else self.name

    def remark_author(self, by: str | None) -> str | None:
        """Like `author`, but with no named users to be mistaken for, `by` stays as it is given."""
        return by if self.is_alone and not is_reserved(by or "") else self.author(by)


def is_reserved(name: str) -> bool:
    return name.partition(":")[0].strip().casefold() in (AUTOMATIC, SHARED)
