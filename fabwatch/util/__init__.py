"""Helpers that know nothing of fabrics."""
