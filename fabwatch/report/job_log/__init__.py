"""The verdict on a job's own output. Users write that output, so it only ever informs a report."""
