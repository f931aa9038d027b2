"""Profiles: what the calls did, and the time that the timing model gives for it."""
