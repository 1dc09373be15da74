"""Stage 2: each detector returns the findings that hold now."""
