"""Switches, over gNMI subscriptions."""
