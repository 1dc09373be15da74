"""What a receiver of alerts is. It only sends: the outbox owns order, retries and storms."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import aiohttp

from fabwatch.model.alert import Alert, AlertType
from fabwatch.model.finding import Kind, Severity
from fabwatch.model.secret_settings import SecretSettings
from fabwatch.model.settings import Period
from fabwatch.util.errors import FabwatchError


class DeliveryError(FabwatchError):
    """Its text never holds an address or a secret.

    Without `retry`, the fault may be in these alerts, so later ones must not wait behind them.
    """

    def __init__(self, message: str, retry: bool = True, wait: float | None = None) -> None:
        super().__init__(message)
        self.retry, self.wait = retry, wait


class Receiver(ABC):
    wants = frozenset(AlertType) - {AlertType.ACKNOWLEDGED}
    max_in_flight = 1
    is_chat = False  # People read it, so it is sent few messages, and several alerts are a digest.
    repeat_every: float | None = None  # If set, what is firing is sent again that often, as opened.

    @abstractmethod
    async def send(self, session: aiohttp.ClientSession, alerts: Sequence[Alert]) -> None:
        """They come oldest first. Raise DeliveryError unless all were accepted."""

    async def close(self) -> None:  # noqa: B027
        """End any connection of its own."""


class ReceiverSettings(SecretSettings):
    name: str | None = None  # In logs and metrics. The default is the type.
    min_severity: Severity = Severity.WARNING  # The least severity to send.
    kinds: tuple[Kind, ...] = ()  # The kinds to send. With none, all.
    nodes: tuple[str, ...] = ()  # Patterns or host lists. With none, all.
    timeout: Period = 10.0  # For one attempt.

    def build(self) -> Receiver:
        """Raise InputError if a secret cannot be read."""
        raise NotImplementedError
