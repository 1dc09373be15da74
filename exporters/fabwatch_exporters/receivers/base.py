"""The interface of an alert receiver. The outbox adds ordering, retries and rate limits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import aiohttp

from fabwatch.model.alert import Alert, AlertType
from fabwatch.model.finding import Severity
from fabwatch.model.kinds import Kind
from fabwatch.model.secret_settings import SecretSettings
from fabwatch.model.settings import Period
from fabwatch.util.errors import FabwatchError


class DeliveryError(FabwatchError):
    """A failure to send. The text never quotes an address or a secret.

    If `retry` is false, these alerts may be the cause, so later ones must not wait behind them.
    """

    def __init__(self, message: str, retry: bool = True, wait: float | None = None) -> None:
        super().__init__(message)
        self.retry, self.wait = retry, wait


class Receiver(ABC):
    wants = frozenset(AlertType) - {AlertType.ACKNOWLEDGED}
    max_in_flight = 1
    is_chat = False  # A chat is rate-limited, and gets several alerts as one digest.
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
    timeout: Period = 10.0  # The time allowed for one attempt to send.

    def build(self) -> Receiver:
        """Create the receiver. Raise InputError if a secret cannot be read."""
        raise NotImplementedError
