"""The I/O that reads sources, one module each."""
