"""Building blocks that several stages of the engine use."""
