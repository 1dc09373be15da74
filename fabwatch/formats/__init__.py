"""Parsers from text to the model. They do no I/O, and own each format's units and quirks."""
