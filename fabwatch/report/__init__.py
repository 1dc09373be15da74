"""Builds reports and renders them as text, CSV and HTML, with no I/O.

Reports are made from the API's JSON, so that a daemon and a trace give the same report.
"""
