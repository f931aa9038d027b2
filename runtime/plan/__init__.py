"""From a stream program and one call's sizes to instruction streams.

`trace` evaluates the stream program to launches. For each, `search` chooses `tiles`, `code` writes
the routine for the cores and `waves` the transfers. `dispatch` and `stream` join the waves.
"""
