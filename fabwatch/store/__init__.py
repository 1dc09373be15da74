"""What outlives the daemon: SQLite for records, a checkpoint, and Parquet for history."""
