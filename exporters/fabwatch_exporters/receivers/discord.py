"""Sends alerts to a Discord webhook."""

import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import aiohttp

from fabwatch.model.alert import Alert
from fabwatch.util.units import MINUTE
from fabwatch_exporters.receivers.base import DeliveryError, Receiver
from fabwatch_exporters.receivers.chat import Chat
from fabwatch_exporters.receivers.endpoint import HttpSettings, Reply, seconds
from fabwatch_exporters.receivers.escaping import escaped_within, length, markdown_text
from fabwatch_exporters.receivers.message import LINK_TEXT, Message

_TITLE_LIMIT, _DESCRIPTION_LIMIT = 256, 4096
_MAX_WAIT = 5 * MINUTE  # Old versions of the API count in milliseconds.
# Discord rejects the whole message if an embed's link has a host such as `mgmt01`.
_EMBEDDABLE = re.compile(
    r"https?://([a-z0-9-]+\.)+([a-z]{2,}|[0-9]+)(:[0-9]+)?(/.*)?", re.IGNORECASE
)
_COLOURS = {"critical": 0xD1242F, "warning": 0xD4A72C, "resolved": 0x1A7F37, "info": 0x6E7781}


class DiscordSettings(HttpSettings):
    type: Literal["discord"]  # A Discord channel.

    def build(self) -> Receiver:
        # Unless told to wait, Discord answers success for a message that it then drops.
        return Discord(self.endpoint(self.address().update_query(wait="true")))


class Discord(Chat):
    _limited_until = 0.0  # Discord bans a sender that keeps running into its rate limit.

    async def send(self, session: aiohttp.ClientSession, alerts: Sequence[Alert]) -> None:
        if (wait := self._limited_until - time.monotonic()) > 0:
            raise DeliveryError("waiting for Discord's rate limit to reset", wait=wait)
        reply = await self._endpoint.exchange(session, self.render(alerts))
        if reply.status < 300 and reply.headers.get("X-RateLimit-Remaining") == "0":
            self._limited_until = time.monotonic() + (_reset(reply) or 0)
        reply.check(_wait(reply) if reply.status == 429 else None)

    def body(self, message: Message) -> dict[str, Any]:
        embed = {
            "title": escaped_within(message.title, markdown_text, _TITLE_LIMIT),
            "description": _description(message),
            "url": message.url if _EMBEDDABLE.fullmatch(message.url or "") else None,
            "color": _COLOURS[message.tone],
        }
        embeds = [{key: value for key, value in embed.items() if value}]
        return {"embeds": embeds, "allowed_mentions": {"parse": []}}

    def fits(self, message: Message) -> bool:
        return length(_description(message)) <= _DESCRIPTION_LIMIT


def _description(message: Message) -> str:
    lines = [markdown_text(line) for line in message.lines]
    if message.url and not _EMBEDDABLE.fullmatch(message.url):
        lines.append(f"{LINK_TEXT}: <{message.url}>")
    return "\n".join(lines)


def _reset(reply: Reply) -> float | None:
    wait = seconds(reply.headers.get("X-RateLimit-Reset-After"))
    if wait is None:
        with suppress(ValueError):
            wait = seconds(float(reply.headers.get("X-RateLimit-Reset", "")) - time.time())
    return wait and min(wait, _MAX_WAIT)


def _wait(reply: Reply) -> float | None:
    """Return the shorter requested wait: the header is rounded up, and the body may be in ms."""
    waits = [reply.wait]
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        waits.append(seconds(json.loads(reply.body)["retry_after"]))
    known = [wait for wait in waits if wait is not None]
    return min(*known, _MAX_WAIT) if known else _reset(reply)
