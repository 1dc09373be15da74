"""An emulated fabric: cabling, jobs, link physics, faults and their ground truth."""
