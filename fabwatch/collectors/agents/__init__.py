"""Both ends of the path from host agents, through an MQTT broker, to the daemon."""
