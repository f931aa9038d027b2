"""A tensor compiler for the AMD XDNA NPU."""
