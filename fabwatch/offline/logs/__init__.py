"""Saved logs: reading them, naming their hosts, and replaying them by their own clocks."""
