"""Follows log files and the journal."""
