version: 1
name: swiglu
doc: silu(gate) * up, element by element, computed in float32.
source: swiglu.tile
types:
  T: [f32, f16, bf16]
launch:
  grid:
    - cdiv(M, BM)
    - cdiv(N, BN)
  constants:
    TILE: 1024
    BN: min(next_power_of_2(N), TILE)
    BM: TILE // BN
  cpu:
    constants: {TILE: 8192}
test:
  reference: references.py:swiglu
  cases:
    - {M: 512, N: 2816}
    - {M: 37, N: 131}
  ranges:
    gate: [-8, 8]
