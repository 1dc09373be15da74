"""The faults that already stand in a fabric, and whether each cable is fit to accept."""
