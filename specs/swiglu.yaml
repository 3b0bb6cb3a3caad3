version: 1
name: swiglu
doc: silu(gate) * up, element by element, computed in float32.
source: swiglu.tile
backward: swiglu_backward.yaml
types:
  T: [f32, f16, bf16]
launch:
  heuristic:
    kind: pointwise
    blocks: {BM: M, BN: N}
test:
  reference: references.py:swiglu
  cases:
    - {M: 512, N: 2816}
    - {M: 37, N: 131}
  ranges:
    gate: [-8, 8]
