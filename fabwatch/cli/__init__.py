"""The commands. They import what is heavy only when they run."""
