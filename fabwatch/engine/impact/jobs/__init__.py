"""Records what happened to each job, and decides whether the fabric killed it."""
