"""fabwatch's outputs: Prometheus metrics and alert receivers."""
