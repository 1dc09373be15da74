"""Collects a whole InfiniBand fabric in-band, from one node."""
