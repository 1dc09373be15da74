"""The base class of chat receivers, which send one message at a time within a size limit."""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import aiohttp

from fabwatch.model.alert import Alert
from fabwatch_exporters.receivers.base import Receiver
from fabwatch_exporters.receivers.digest import digest
from fabwatch_exporters.receivers.endpoint import Endpoint, encoded
from fabwatch_exporters.receivers.message import MAX_LINE, Message

_MAX_ITEMS = 500  # No service has room for more.


class Chat(Receiver):
    is_chat = True
    max_in_flight = 5000

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    @abstractmethod
    def body(self, message: Message) -> dict[str, Any]: ...

    @abstractmethod
    def fits(self, message: Message) -> bool: ...

    async def send(self, session: aiohttp.ClientSession, alerts: Sequence[Alert]) -> None:
        await self._endpoint.post(session, self.render(alerts))

    def render(self, alerts: Sequence[Alert]) -> bytes:
        return encoded(self.body(self._fit(digest(alerts))))

    def _fit(self, message: Message) -> Message:
        """Shorten a message until it fits. Each try is measured after escaping."""
        if len(message.items) <= _MAX_ITEMS and self.fits(message):
            return message
        counts = range(min(len(message.items), _MAX_ITEMS))
        too_many = bisect_left(counts, True, key=lambda x: not self.fits(message.first(x)))
        if too_many:
            return message.first(too_many - 1)
        message = message.first(0)
        return next(filter(self.fits, map(message.narrowed, range(MAX_LINE, 0, -20))))
