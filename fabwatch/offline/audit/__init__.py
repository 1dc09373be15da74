"""Audits a fabric: its existing faults, and whether each cable is fit to accept."""
