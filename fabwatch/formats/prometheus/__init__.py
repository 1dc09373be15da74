"""Prometheus exporters: their text, what their series mean, and the ports they add up to."""
