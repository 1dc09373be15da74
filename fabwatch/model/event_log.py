"""Entries of the append-only event log: what happened to incidents, silences and the fabric."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from fabwatch.model.topology import Port


class EntryType(StrEnum):
    """What an entry records. The values are stored, so add to them and rename none."""

    OPENED = "opened"
    REOPENED = "reopened"
    ESCALATED = "escalated"
    KIND_CHANGED = "kind_changed"
    CLEARED = "cleared"  # The fault stopped showing. The incident resolves if it stays away.
    RECURRED = "recurred"  # The fault came back before the incident resolved.
    UNVERIFIED = "unverified"  # The fault does not show, but nothing shows that it has gone.
    MERGED = "merged"
    RESOLVED = "resolved"
    ACKNOWLEDGED = "acknowledged"
    REPAIRED = "repaired"
    REPAIR_HELD = "repair_held"
    REPAIR_FAILED = "repair_failed"
    SILENCE_ADDED = "silence_added"
    SILENCE_ENDED = "silence_ended"
    LINK_ADDED = "link_added"
    LINK_REMOVED = "link_removed"
    LINK_RECABLED = "link_recabled"
    SPEED_CHANGED = "speed_changed"
    MODULE_REPLACED = "module_replaced"
    ADAPTER_REPLACED = "adapter_replaced"
    FIRMWARE_CHANGED = "firmware_changed"
    MASTER_CHANGED = "master_changed"
    ACTION = "action"  # `after` has its id, verb, target and state, or the state `ended`.
    BREAKER_TRIPPED = "breaker_tripped"
    BREAKER_RESET = "breaker_reset"
    LOG_LINE = "log_line"  # A line of a device's or a program's log, at its own time.


# The entries whose text is a person's comment.
NOTE_TYPES = (EntryType.ACKNOWLEDGED, EntryType.REPAIRED, EntryType.SILENCE_ADDED)


@dataclass(frozen=True, slots=True)
class LogEntry:
    time: float
    type: EntryType
    incident: int | None = None
    silence: int | None = None
    ports: tuple[Port, ...] = ()
    by: str | None = None  # The person who did it. None if fabwatch observed it.
    text: str | None = None  # The person's comment, or the incident's summary at that time.
    # The values that changed, as plain JSON, such as {"severity": "warning"}.
    before: Mapping[str, Any] | None = None
    after: Mapping[str, Any] | None = None
