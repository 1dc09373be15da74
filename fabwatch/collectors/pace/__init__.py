"""Sources that measure how fast jobs run."""
