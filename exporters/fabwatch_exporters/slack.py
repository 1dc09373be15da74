"""Slack's incoming webhooks."""

import html
from dataclasses import dataclass
from typing import Any, Literal

import aiohttp

from fabwatch.model.incident import Event, EventType
from fabwatch.model.wording import cost_text
from fabwatch_exporters.receiver import Endpoint, Receiver, ReceiverSettings

_HEADER_LIMIT, _SECTION_LIMIT = 150, 3000


class SlackSettings(ReceiverSettings):
    type: Literal["slack"]

    def build(self, fabric: str) -> Receiver:
        return Slack(self.endpoint(), fabric)


@dataclass(frozen=True, slots=True)
class Slack:
    endpoint: Endpoint
    fabric: str

    async def send(self, session: aiohttp.ClientSession, event: Event) -> None:
        await self.endpoint.post(session, message(event, self.fabric))


def message(event: Event, fabric: str) -> dict[str, Any]:
    """Names come from the fabric and the scheduler, so everything is plain text, never markup."""
    incident = event.incident
    resolved = event.type is EventType.RESOLVED
    title = f"{'Resolved' if resolved else incident.severity.title()}: {incident.kind} on {fabric}"
    lines = [
        incident.summary,
        f"Cost: {cost_text(incident.to_json()['impact'], not resolved)}",
    ]
    if incident.merged_into is not None:
        title = f"Merged: {incident.kind} on {fabric}"
        lines[1] = "Other links share this fault, so it goes on as part of one larger incident."
    if not resolved:
        lines += [f"Cause: {incident.lead.cause}", f"Action: {incident.lead.action}"]
    blocks = [
        {"type": "header", "text": _plain(title, _HEADER_LIMIT)},
        {"type": "section", "text": _plain("\n".join(lines), _SECTION_LIMIT)},
    ]
    notification = _escaped(f"{title}. {incident.summary}", _SECTION_LIMIT)
    return {"text": notification, "mrkdwn": False, "blocks": blocks}


def _plain(text: str, limit: int) -> dict[str, Any]:
    return {"type": "plain_text", "text": _escaped(text, limit), "emoji": False}


def _escaped(text: str, limit: int) -> str:
    escaped = html.escape(text, quote=False)
    if len(escaped) <= limit:
        return escaped
    head = escaped[: limit - 1]
    return (head.rpartition("&")[0] if "&" in head[-4:] else head) + "…"
