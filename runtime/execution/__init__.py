"""Executables and their calls, and designs that npuc did not write."""
