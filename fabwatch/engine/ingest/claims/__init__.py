"""Tests each reading against physics, its own past and the other end before it counts."""
