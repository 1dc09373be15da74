"""What people's commands do to findings: silences, maintenance windows and repairs."""
