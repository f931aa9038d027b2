"""A part's loops, and one choice of tiles for them."""
