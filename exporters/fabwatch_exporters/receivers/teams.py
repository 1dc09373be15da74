"""Sends alerts to a Microsoft Teams workflow, as text runs, which are not parsed as Markdown."""

from typing import Any, Literal

from fabwatch_exporters.receivers.base import Receiver
from fabwatch_exporters.receivers.chat import Chat
from fabwatch_exporters.receivers.endpoint import HttpSettings, encoded
from fabwatch_exporters.receivers.message import LINK_TEXT, Message

_MAX_BYTES = 20_000  # 28 KB is documented, but cards have been refused from 21 KB.
_COLOURS = {"critical": "Attention", "warning": "Warning", "resolved": "Good"}


class TeamsSettings(HttpSettings):
    type: Literal["teams"]  # A Microsoft Teams workflow.

    def build(self) -> Receiver:
        return Teams(self.endpoint())


class Teams(Chat):
    def body(self, message: Message) -> dict[str, Any]:
        colour = _COLOURS.get(message.tone, "Default")
        title = _block(message.title, weight="Bolder", size="Medium", color=colour)
        link = {"type": "Action.OpenUrl", "title": LINK_TEXT, "url": message.url}
        card = {
            "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
            "type": "AdaptiveCard",
            "version": "1.2",
            "msteams": {"width": "Full"},
            "body": [title, *map(_block, message.lines)],
            "actions": [link] if message.url else [],
        }
        kind = "application/vnd.microsoft.card.adaptive"
        return {
            "type": "message",
            "attachments": [{"contentType": kind, "contentUrl": None, "content": card}],
        }

    def fits(self, message: Message) -> bool:
        return len(encoded(self.body(message))) <= _MAX_BYTES


def _block(text: str, **style: str) -> dict[str, Any]:
    return {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text, **style}]}
