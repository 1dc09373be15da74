"""Sends alerts to Slack, Teams, Mattermost and Discord, each within its size limit."""

import html
import json
import re
import time
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import aiohttp

from fabwatch.model.alert import Alert
from fabwatch.util.tasks import in_thread
from fabwatch.util.units import MINUTE
from fabwatch_exporters.receivers.base import DeliveryError, Receiver
from fabwatch_exporters.receivers.endpoint import Endpoint, HttpSettings, Reply, encoded, seconds
from fabwatch_exporters.receivers.escaping import escaped_within, length, markdown_text
from fabwatch_exporters.receivers.message import LINK_TEXT, MAX_LINE, CommandLine, Message, digest

_MAX_ITEMS = 500  # No service has room for more.
_SLACK_HEADER_LIMIT, _SLACK_SECTION_LIMIT = 150, 3000
_TEAMS_MAX_BYTES = 20_000  # 28 KB is documented, but cards have been refused from 21 KB.
_TEAMS_COLOURS = {"critical": "Attention", "warning": "Warning", "resolved": "Good"}
_MATTERMOST_LIMIT = 16_383  # A longer text is split into several posts.
_DISCORD_TITLE_LIMIT, _DISCORD_TEXT_LIMIT = 256, 4096
_DISCORD_MAX_WAIT = 5 * MINUTE  # Old versions of the API count in milliseconds.
_DISCORD_COLOURS = {"critical": 0xD1242F, "warning": 0xD4A72C, "resolved": 0x1A7F37}
_DISCORD_GREY = 0x6E7781
# Discord rejects the whole message if an embed's link has a host such as `mgmt01`.
_EMBEDDABLE = re.compile(
    r"https?://([a-z0-9-]+\.)+([a-z]{2,}|[0-9]+)(:[0-9]+)?(/.*)?", re.IGNORECASE
)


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
        await self._endpoint.post(session, await in_thread(self.render, alerts))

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


class SlackSettings(HttpSettings):
    type: Literal["slack"]  # A Slack channel.

    def build(self) -> Receiver:
        return Slack(Endpoint(self))


class Slack(Chat):
    def body(self, message: Message) -> dict[str, Any]:
        title = escaped_within(message.title, _slack_escape, _SLACK_HEADER_LIMIT)
        blocks = [{"type": "header", "text": _plain_text(title)}]
        if section := _slack_escape("\n".join(message.lines)):
            blocks.append({"type": "section", "text": _plain_text(section)})
        if message.url:
            link = {"type": "mrkdwn", "text": f"<{_slack_escape(message.url)}|{LINK_TEXT}>"}
            blocks.append({"type": "section", "text": link})
        notification = escaped_within(message.headline, _slack_escape, _SLACK_SECTION_LIMIT)
        return {"text": notification, "mrkdwn": False, "unfurl_links": False, "blocks": blocks}

    def fits(self, message: Message) -> bool:
        return length(_slack_escape("\n".join(message.lines))) <= _SLACK_SECTION_LIMIT


def _plain_text(text: str) -> dict[str, Any]:
    return {"type": "plain_text", "text": text, "emoji": False}


def _slack_escape(text: str) -> str:
    return html.escape(text, quote=False)


class TeamsSettings(HttpSettings):
    type: Literal["teams"]  # A Microsoft Teams workflow.

    def build(self) -> Receiver:
        return Teams(Endpoint(self))


class Teams(Chat):
    def body(self, message: Message) -> dict[str, Any]:
        colour = _TEAMS_COLOURS.get(message.tone, "Default")
        title = _text_run(message.title, weight="Bolder", size="Medium", color=colour)
        link = {"type": "Action.OpenUrl", "title": LINK_TEXT, "url": message.url}
        card = {
            "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
            "type": "AdaptiveCard",
            "version": "1.2",
            "msteams": {"width": "Full"},
            "body": [title, *map(_text_run, message.lines)],
            "actions": [link] if message.url else [],
        }
        kind = "application/vnd.microsoft.card.adaptive"
        return {
            "type": "message",
            "attachments": [{"contentType": kind, "contentUrl": None, "content": card}],
        }

    def fits(self, message: Message) -> bool:
        return len(encoded(self.body(message))) <= _TEAMS_MAX_BYTES


def _text_run(text: str, **style: str) -> dict[str, Any]:
    """Build a block of a Teams card that is not parsed as Markdown."""
    return {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text, **style}]}


class MattermostSettings(HttpSettings):
    type: Literal["mattermost"]  # A Mattermost channel.

    def build(self) -> Receiver:
        return Mattermost(Endpoint(self))


class Mattermost(Chat):
    def body(self, message: Message) -> dict[str, Any]:
        lines = [f"#### {markdown_text(message.title)}", *map(_markdown_line, message.lines)]
        link = [f"[{LINK_TEXT}]({message.url})"] if message.url else []
        return {"text": "\n".join([*lines, *link])}

    def fits(self, message: Message) -> bool:
        return length(self.body(message)["text"]) <= _MATTERMOST_LIMIT


def _markdown_line(line: str) -> str:
    if isinstance(line, CommandLine):
        return "{}: `{}`".format(*line.split(": ", 1))
    return markdown_text(line)


class DiscordSettings(HttpSettings):
    type: Literal["discord"]  # A Discord channel.

    def build(self) -> Receiver:
        # Unless told to wait, Discord answers success for a message that it then drops.
        return Discord(Endpoint(self, self.address().update_query(wait="true")))


class Discord(Chat):
    _limited_until = 0.0  # Discord bans a sender that keeps running into its rate limit.

    async def send(self, session: aiohttp.ClientSession, alerts: Sequence[Alert]) -> None:
        if (wait := self._limited_until - time.monotonic()) > 0:
            raise DeliveryError("waiting for Discord's rate limit to reset", wait=wait)
        reply = await self._endpoint.exchange(session, self.render(alerts))
        if reply.status < 300 and reply.headers.get("X-RateLimit-Remaining") == "0":
            self._limited_until = time.monotonic() + (_rate_limit_reset(reply) or 0)
        reply.check(_retry_after(reply) if reply.status == 429 else None)

    def body(self, message: Message) -> dict[str, Any]:
        embed = {
            "title": escaped_within(message.title, markdown_text, _DISCORD_TITLE_LIMIT),
            "description": _discord_text(message),
            "url": message.url if _EMBEDDABLE.fullmatch(message.url or "") else None,
            "color": _DISCORD_COLOURS.get(message.tone, _DISCORD_GREY),
        }
        embeds = [{key: value for key, value in embed.items() if value}]
        return {"embeds": embeds, "allowed_mentions": {"parse": []}}

    def fits(self, message: Message) -> bool:
        return length(_discord_text(message)) <= _DISCORD_TEXT_LIMIT


def _discord_text(message: Message) -> str:
    lines = list(map(_markdown_line, message.lines))
    if message.url and not _EMBEDDABLE.fullmatch(message.url):
        lines.append(f"{LINK_TEXT}: <{message.url}>")
    return "\n".join(lines)


def _rate_limit_reset(reply: Reply) -> float | None:
    wait = seconds(reply.headers.get("X-RateLimit-Reset-After"))
    if wait is None:
        with suppress(ValueError):
            wait = seconds(float(reply.headers.get("X-RateLimit-Reset", "")) - time.time())
    return wait and min(wait, _DISCORD_MAX_WAIT)


def _retry_after(reply: Reply) -> float | None:
    """Return the shorter requested wait: the header is rounded up, and the body may be in ms."""
    waits = [reply.wait]
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        waits.append(seconds(json.loads(reply.body)["retry_after"]))
    known = [wait for wait in waits if wait is not None]
    return min(*known, _DISCORD_MAX_WAIT) if known else _rate_limit_reset(reply)
