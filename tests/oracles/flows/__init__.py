"""Collectives simulated as flows on real paths. It shares no code with the estimator it checks."""
