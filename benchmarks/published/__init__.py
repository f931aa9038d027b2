"""Designs whose speed on real NPUs is published, rebuilt from their descriptions."""
