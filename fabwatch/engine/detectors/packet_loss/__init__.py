"""Detects a link that loses packets with no error counter moving."""
