"""When links went down, counted once each, and which of those losses have an innocent reason."""
