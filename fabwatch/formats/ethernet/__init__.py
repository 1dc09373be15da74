"""What Ethernet hosts and switches print about their ports."""
