"""Collects from switches over gNMI subscriptions."""
