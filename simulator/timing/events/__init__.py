"""The discrete-event engine, in the subset of Python that `native.translate` compiles."""
