"""The long-running processes: the daemon and the host agent, and the check of their setup."""
