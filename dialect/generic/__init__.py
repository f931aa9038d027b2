"""MLIR's generic form as plain Python data.

MLIR's own bindings do not serve here: they hide the properties of unregistered ops, and refuse a
`func.call` inside an `aie.core`.
"""
