"""Finds the lines of a log that say something about a link."""
