"""fabwatch's outputs, one module each."""
