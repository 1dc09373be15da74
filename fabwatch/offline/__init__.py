"""The engine and the parsers on saved files, with no daemon."""
