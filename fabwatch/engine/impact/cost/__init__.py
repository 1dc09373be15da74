"""Turns faults on a job's links into lost GPU-hours."""
