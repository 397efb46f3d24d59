"""Compiling a run for hardware that is not here, and reading what comes out. Internal."""
