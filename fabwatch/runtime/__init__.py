"""What the daemon and the offline commands share: reading files, and containing exceptions."""
