version: 1
name: row_sum
doc: The sum over the last axis, accumulated in float32.
source: row_sum.tile
declared: row_sum_declared
types:
  T: [f32, f16, bf16]
launch:
  heuristic:
    kind: reduction
    hint: inner
    blocks: {BM: M}
    reduce: {BN: N}
test:
  reference: references.py:row_sum
  cases:
    - {M: 4000, N: 3000}
    - {M: 131, N: 37}
