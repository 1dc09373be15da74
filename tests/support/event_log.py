"""Reads a store's whole event log."""

from fabwatch.model.event_log import LogEntry


def stored_entries(records, types):
    entries = records.reader().records(LogEntry, "SELECT record FROM events ORDER BY id")
    return [each for each in entries if each.type in set(types)]
