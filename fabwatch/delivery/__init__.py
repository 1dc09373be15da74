"""Routes alerts to receivers, and delivers them."""
