"""Exporters that a site already runs."""
