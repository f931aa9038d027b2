"""The elaborator: runs a syntax tree on symbolic values, and leaves tensor-level IR behind."""
