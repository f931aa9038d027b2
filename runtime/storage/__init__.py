"""Device memory, and the tensors and packed weights that lie in it."""
