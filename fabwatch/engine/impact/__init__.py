"""Stage 4: estimate what each incident costs the jobs that use its links."""
