"""fabwatch's default thresholds, as commented TOML files."""
