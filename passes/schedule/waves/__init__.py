"""Cuts a part into waves, and describes their transfers."""
