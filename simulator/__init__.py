"""The array simulator.

It does not use MLIR's bindings. They hide the properties of unregistered ops and cannot parse a
call inside `aie.core`, and llvmlite can load cached machine code where MLIR's execution engine
cannot. Machine code is made for each function alone, so configurations share what they have in
common.

These save time for any design, and change no result and no check:

- bf16 products in one block widen a left operand once for all that share it.
- Adjacent loads or stores are checked and stamped together.
- The agents of a core that shares no buffer or lock with another tile get clocks of one cache line,
  which link to shared snapshots.
- A broadcast waits until it can fill all of its receivers' buffers, so a core works longer at each
  visit.
"""
