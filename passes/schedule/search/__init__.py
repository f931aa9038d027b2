"""Chooses a part's schedule: its tile sizes, its placement and its buffering."""
