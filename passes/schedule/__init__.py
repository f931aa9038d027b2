"""The passes that run once for each step and shape: `pipeline.schedule_passes` lists them.

They decide on plain records, and build ops only for what they have chosen. `tiling` says what a
choice of tiles makes of each operand, `search` ranks the choices, `code` writes the cores' code for
one, and `waves` its transfers.
"""
