"""The front ends, the elaborator, the driver and `npu-opt`."""
