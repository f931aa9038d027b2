"""The program of a core: tile functions, and the sequencer that calls them.

The vector unit has f32 sums, integer sums, comparisons and masks, shuffles, and one multiplier,
which adds exact products of bf16 numbers to f32. It has no f32 product or comparison and no f16.
So:

- A product cuts each factor into three bf16 parts, and sums eight of their nine products.
- A sum that must round once gets a second, which adds what the first lost.
- A quotient is a long division of the significands, in five bf16 digits.
- `sqrt` and `rsqrt` take Newton's method from a guess made of the bits.
- Comparisons, `maximum` and f16 are integer operations on the bits.
- The rough `gelu`, `tanh` and `erf`, and a softmax's weights, have a polynomial give the logarithm
  of the tail, as a fixed-point number whose bits are nearly its power of two.
- An i32 product, quotient or remainder takes 32 rounds of shifts and sums, since mlir-aie has no
  wrapping vector product and no division.
"""
