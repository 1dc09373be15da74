"""From a link's fault to the jobs that cross it, and to GPU time."""
