"""Detectors: each is given whole columns and returns the few findings that hold now."""
