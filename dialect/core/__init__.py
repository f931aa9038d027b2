"""One model of a core's compiler. It gives the cycles, the program bytes and the stack of any code.

It follows Peano's rules, and works on generic form, so the passes and the timing model share it.

- Selection turns each op into the instructions that mlir-aie and Peano make of it, with address
  arithmetic, constants, and moves between the vector and accumulator files.
- List scheduling places them in bundles of two loads, a store, a scalar op, a move and a vector op.
  A value that finds no register is spilled. A load waits for a store that may overlap it.
- A loop's turns overlap only if their least number is known. Hardware loops have a set-up and a
  least length, constant loops unroll, and a jump has five delay slots and padding at its target.
"""
