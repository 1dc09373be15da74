"""Readers for each table file format. Each yields rows in parts of bounded size."""
