"""Log lines: where each belongs, and what they add to the counters."""
