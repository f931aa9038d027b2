"""Language models, written in the DSL."""
