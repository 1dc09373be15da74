"""What Slurm and Kubernetes say about jobs and hosts."""
