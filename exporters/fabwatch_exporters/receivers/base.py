"""The interface of an alert receiver. The outbox adds ordering, retries and rate limits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated

import aiohttp
from pydantic import BeforeValidator, PlainValidator

from fabwatch.model.alert import Alert, AlertType
from fabwatch.model.finding import Severity
from fabwatch.model.kinds import Kind
from fabwatch.model.secret_settings import SecretSettings
from fabwatch.model.settings import Period
from fabwatch.model.topology import Tier
from fabwatch.util.errors import FabwatchError
from fabwatch.util.schedule import Schedule, parse_schedule


def listed(value: object) -> object:
    """Let a key that takes a list take one text too."""
    return [value] if isinstance(value, str) else value


_Schedule = Annotated[Schedule, PlainValidator(lambda text: parse_schedule(str(text)))]


class DeliveryError(FabwatchError):
    """A failure to send. The text never quotes an address or a secret.

    If `retry` is false, these alerts may be the cause, so later ones must not wait behind them.
    If one recipient is the cause, `drop` says whether to give them up. If not, it is None.
    """

    def __init__(
        self, message: str, retry: bool = True, wait: float | None = None, drop: bool | None = None
    ) -> None:
        super().__init__(message)
        self.retry, self.wait, self.drop = retry, wait, drop


class Receiver(ABC):
    wants = frozenset(AlertType) - {AlertType.ACKNOWLEDGED}
    max_in_flight = 1
    is_chat = False  # A chat is rate-limited, and gets several alerts as one digest.
    is_for_owners = False  # It gets only the notices for jobs' owners.
    repeat_every: float | None = None  # If set, firing alerts are sent again this often.

    @abstractmethod
    async def send(self, session: aiohttp.ClientSession, alerts: Sequence[Alert]) -> None:
        """Send the alerts, oldest first. Raise DeliveryError unless all were accepted."""

    async def close(self) -> None:  # noqa: B027
        """Close any connection that the receiver opened itself."""


class ReceiverSettings(SecretSettings):
    name: str | None = None  # The name in logs and metrics. The default is the type.
    min_severity: Severity = Severity.WARNING  # The lowest severity to send.
    kinds: tuple[Kind, ...] = ()  # The kinds of incident to send. The default is all.
    # Patterns or host lists of the nodes whose incidents to send. The default is all.
    nodes: tuple[str, ...] = ()
    exclude_nodes: tuple[str, ...] = ()  # Patterns or host lists of the nodes to leave out.
    # Patterns of the racks whose incidents to send. The default is all.
    racks: tuple[str, ...] = ()
    tiers: tuple[Tier, ...] = ()  # The tiers whose incidents to send. The default is all.
    # When to send, such as `"Mon-Fri 09:00-18:00 Europe/Berlin"`, or a list. The default is always.
    hours: Annotated[tuple[_Schedule, ...], BeforeValidator(listed)] = ()
    timeout: Period = 10.0  # The time allowed for one attempt to send.

    def build(self) -> Receiver:
        """Create the receiver. Raise InputError if a secret cannot be read."""
        raise NotImplementedError

    def build_all(self, name: str) -> dict[str, Receiver]:
        """Create a receiver for each queue that the section needs, by the queue's name."""
        return {name: self.build()}

    @property
    def tells_owners(self) -> bool:
        return False

    def owner_address(self, user: str) -> str | None:
        """Return where to tell a user that the network killed their job."""
        return None
