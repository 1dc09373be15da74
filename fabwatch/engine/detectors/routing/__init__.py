"""Detects wrong forwarding tables, and a routing engine that fell back."""
