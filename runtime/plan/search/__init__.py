"""Chooses how a launch runs: its staging, its pieces, its tile sizes and its placement."""
