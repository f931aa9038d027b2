"""Compiles core programs for the host, with the array's arithmetic and a check on every access."""
