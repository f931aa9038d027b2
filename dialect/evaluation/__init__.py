"""Evaluates stream programs: from a call's sizes and integers to the launches that it makes.

`npu-bind-sizes` and the runtime both use it. The interpreter shares its integers and its loops.
"""
