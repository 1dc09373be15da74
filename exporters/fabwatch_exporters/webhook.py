"""Each event as JSON, for a site's own automation."""

from dataclasses import dataclass
from typing import Literal

import aiohttp

from fabwatch.model.incident import Event
from fabwatch_exporters.receiver import Endpoint, Receiver, ReceiverSettings


class WebhookSettings(ReceiverSettings):
    type: Literal["webhook"]

    def build(self, fabric: str) -> Receiver:
        return Webhook(self.endpoint(), fabric)


@dataclass(frozen=True, slots=True)
class Webhook:
    endpoint: Endpoint
    fabric: str

    async def send(self, session: aiohttp.ClientSession, event: Event) -> None:
        body = {"event": event.type, "fabric": self.fabric, "incident": event.incident.to_json()}
        await self.endpoint.post(session, body)
