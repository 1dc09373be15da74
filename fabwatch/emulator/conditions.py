"""What faults do to the fabric in one interval."""

import numpy as np

from fabwatch.util.arrays import Indices


class Conditions:
    """The faults' effects on each port during (`after`, `by`], in seconds from the start."""

    def __init__(self, ports: int, after: float, by: float) -> None:
        self.after, self.by = after, by
        self.down_for = np.zeros(ports)  # Seconds down at the end of the interval. 0 means up.
        self.downs = np.zeros(ports, np.uint64)
        self.seconds_down = np.zeros(ports)
        self.disabled = np.zeros(ports, np.bool_)
        self.silent = np.zeros(ports, np.bool_)
        self.reset = np.zeros(ports, np.bool_)
        self.saturated = np.zeros(ports, np.bool_)
        self.width = np.ones(ports)  # The share of its lanes that work.
        self.weight = np.ones(ports)  # Its share of traffic, relative to parallel links.
        self.warming = np.zeros(ports)  # Degrees.
        self.worsening = np.zeros(ports)  # Decades of raw BER at this receiver.
        self.min_log_ber = np.full(ports, -np.inf)
        self.bursty = np.zeros(ports, np.bool_)
        self.laser_loss = np.zeros(ports)  # Decibels, in what this port sends.
        self.path_loss = np.zeros(ports)  # Decibels, on the way to this port.
        self.dark_lane = np.zeros(ports)  # Decibels, on one lane that the link has given up.
        self.symbol_error_ratio = np.zeros(ports)
        self.stall = np.zeros(ports)
        self.forced_load = np.full(ports, np.nan)
        self.pause_sent = np.zeros(ports)

    def outage(self, ports: Indices, start: float, end: float) -> None:
        """Take these ports' links down for [start, end)."""
        if start > self.by or end <= self.after:
            return
        ends = np.union1d(ports, ports ^ 1)
        self.downs[ends] += np.uint64(start > self.after)
        self.seconds_down[ends] += min(end, self.by) - max(start, self.after)
        if end > self.by:
            self.down_for[ends] = max(self.by - start, 1e-3)
