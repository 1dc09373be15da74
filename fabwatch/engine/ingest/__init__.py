"""Stage 1: turn batches into each port's state, counter increments and link-down events."""
