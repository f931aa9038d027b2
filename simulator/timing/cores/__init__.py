"""Turns a core's program into native code that only follows its control flow and counts cycles."""
