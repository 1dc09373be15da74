"""A whole InfiniBand fabric, read in-band from one node."""
