"""Records each time that a link went down, once, and what explains it."""
