"""Cuts a launch into waves, and describes their transfers."""
