"""Judges counters of rare events by their rates: one mechanism, and a table of counters."""
