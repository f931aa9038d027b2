"""The two front ends. Both give Python's own `ast` nodes, which are the one syntax tree."""
