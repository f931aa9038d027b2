"""A launch's loops, and one choice of tiles for them."""
