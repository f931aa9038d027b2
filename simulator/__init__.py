"""The array simulator."""
