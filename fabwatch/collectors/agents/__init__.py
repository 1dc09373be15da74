"""Carries host agents' reports through an MQTT broker to the daemon."""
