"""Stored state: SQLite for records, a checkpoint for the engine, and Parquet for history."""
