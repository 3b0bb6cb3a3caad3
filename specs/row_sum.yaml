version: 1
name: row_sum
doc: The sum over the last axis, accumulated in float32.
source: row_sum.tile
types:
  T: [f32, f16, bf16]
launch:
  grid:
    - cdiv(M, BM)
  constants:
    TILE: 2048
    BN: min(next_power_of_2(N), TILE)
    BM: TILE // BN
  cpu:
    constants: {TILE: 8192}
test:
  reference: references.py:row_sum
  cases:
    - {M: 4000, N: 3000}
    - {M: 131, N: 37}
