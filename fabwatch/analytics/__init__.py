"""Questions about the stored past. They use pandas, and run in the process that `worker` starts."""
