"""Sends alerts to a Mattermost incoming webhook."""

from typing import Any, Literal

from fabwatch_exporters.receivers.base import Receiver
from fabwatch_exporters.receivers.chat import Chat
from fabwatch_exporters.receivers.endpoint import HttpSettings
from fabwatch_exporters.receivers.escaping import length, markdown_text
from fabwatch_exporters.receivers.message import LINK_TEXT, Message

_POST_LIMIT = 16_383  # A longer text is split into several posts.


class MattermostSettings(HttpSettings):
    type: Literal["mattermost"]  # A Mattermost channel.

    def build(self) -> Receiver:
        return Mattermost(self.endpoint())


class Mattermost(Chat):
    def body(self, message: Message) -> dict[str, Any]:
        lines = [f"#### {markdown_text(message.title)}", *map(markdown_text, message.lines)]
        link = [f"[{LINK_TEXT}]({message.url})"] if message.url else []
        return {"text": "\n".join([*lines, *link])}

    def fits(self, message: Message) -> bool:
        return length(self.body(message)["text"]) <= _POST_LIMIT
