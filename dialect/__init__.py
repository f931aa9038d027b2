"""What all the other packages share.

The `npu` dialect and the evaluation of its stream programs; the AIE builders and verifiers; the
model of a core; the descriptions of targets and formats; errors; and the disk cache.
"""
