"""Actuators: the only code that can change a fabric or a scheduler."""
