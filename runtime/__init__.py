"""Executables, streams, devices, the interpreter and checking."""
