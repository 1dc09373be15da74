"""Places the jobs on the fabric, and finds which links each one sends over."""
