version: 1
name: histogram
doc: How many elements hold each of 0 to BINS - 1. Other values are not counted.
source: histogram.tile
types:
  I: [i64, i32, u8]
params:
  x: I[...N]
  counts: out i64[BINS]
steps:
  - kernel: count_parts
    launch:
      heuristic:
        kind: reduction
        reduce: {BLOCK: N}
        splits: SPLITS
      grid: [P]
      constants:
        # No more rows than the elements pay for.
        P: min(cdiv(N, max(BINS, 1)), SPLITS)
  - kernel: add_parts
    launch:
      heuristic:
        kind: pointwise
        one_per_thread: true
        blocks: {BLOCK: BINS}
      cpu:
        constants: {BLOCK: 256}
test:
  reference: references.py:histogram
  cases:
    - {N: 1000000, BINS: 256}
    - {N: 4099, BINS: 300, I: i32}
  ranges:
    x:
      - where(I == u8, 0, -2)
      - where(I == u8, 255, BINS + 1)
