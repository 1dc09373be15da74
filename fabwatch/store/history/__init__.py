"""Per-port history in Parquet: every sample at first, and coarser with age."""
