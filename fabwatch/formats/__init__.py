"""Parsers from text to the model. They handle each format's units and quirks, and do no I/O."""
