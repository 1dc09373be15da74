"""Sources that list which jobs run on which hosts."""
