"""Turns saved output of any tool, from one time or several, into a recording."""
