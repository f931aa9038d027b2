"""Locks, DMAs, streams and the instruction processor.

The functions here are Python in the subset that `native.translate` compiles, and run as machine
code. They stop at the first fault, and leave it to `report` to explain.
"""
