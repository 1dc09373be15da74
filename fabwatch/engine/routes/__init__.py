"""Checks forwarding tables against the cabling. It keeps no state."""
