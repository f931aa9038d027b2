"""The kernel library, written in the DSL."""
