"""gNMI: its messages, what their paths mean, and the ports that they add up to."""
