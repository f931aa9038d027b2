"""A call's Python arguments: what a kernel is specialised for, and how they are bound to it."""
