"""Sends alerts to a Slack incoming webhook, as plain text blocks and one link."""

import html
from typing import Any, Literal

from fabwatch_exporters.receivers.base import Receiver
from fabwatch_exporters.receivers.chat import Chat
from fabwatch_exporters.receivers.endpoint import HttpSettings
from fabwatch_exporters.receivers.escaping import escaped_within, length
from fabwatch_exporters.receivers.message import LINK_TEXT, Message

_HEADER_LIMIT, _SECTION_LIMIT = 150, 3000


class SlackSettings(HttpSettings):
    type: Literal["slack"]  # A Slack channel.

    def build(self) -> Receiver:
        return Slack(self.endpoint())


class Slack(Chat):
    def body(self, message: Message) -> dict[str, Any]:
        title = escaped_within(message.title, _escaped, _HEADER_LIMIT)
        blocks = [{"type": "header", "text": _plain(title)}]
        if message.lines:
            blocks.append({"type": "section", "text": _plain(_section(message))})
        if message.url:
            link = {"type": "mrkdwn", "text": f"<{_escaped(message.url)}|{LINK_TEXT}>"}
            blocks.append({"type": "section", "text": link})
        notification = escaped_within(message.headline, _escaped, _SECTION_LIMIT)
        return {"text": notification, "mrkdwn": False, "unfurl_links": False, "blocks": blocks}

    def fits(self, message: Message) -> bool:
        return length(_section(message)) <= _SECTION_LIMIT


def _section(message: Message) -> str:
    return _escaped("\n".join(message.lines))


def _plain(text: str) -> dict[str, Any]:
    return {"type": "plain_text", "text": text, "emoji": False}


def _escaped(text: str) -> str:
    return html.escape(text, quote=False)
