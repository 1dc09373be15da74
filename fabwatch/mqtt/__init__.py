"""The one MQTT client. No error holds the broker's address or a password."""
