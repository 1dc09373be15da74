"""Counters in, priced incidents out. No I/O and no clock."""
