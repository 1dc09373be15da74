"""The MQTT client. No error quotes the broker's address or a password."""
