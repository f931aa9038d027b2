"""Chooses how a launch runs: its pieces, its tile sizes and its place on the array."""
