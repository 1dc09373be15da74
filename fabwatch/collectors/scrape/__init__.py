"""Scrapes the Prometheus exporters that a site already runs."""
