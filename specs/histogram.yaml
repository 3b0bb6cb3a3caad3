version: 1
name: histogram
doc: How many elements hold each of 0 to BINS - 1. Other values are not counted.
source: histogram.tile
types:
  I: [i64, i32, u8]
launch:
  grid:
    - cdiv(N, BLOCK)
  constants: {BLOCK: 1024}
  cpu:
    constants: {BLOCK: 8192}
test:
  reference: references.py:histogram
  cases:
    - {N: 1000000, BINS: 256}
  ranges:
    x:
      - where(I == u8, 0, -2)
      - where(I == u8, 255, BINS + 1)
