"""Saved output of any tool, at one time or several, as a recording."""
