"""Writes a routine as instructions for the cores' sequencer."""
