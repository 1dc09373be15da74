"""Stage 3: diagnose and group findings, and track each incident from opening to resolution."""
