version: 1
name: gelu_backward
doc: The gradient of `gelu`.
source: gelu_backward.tile
types:
  T: [f32, f16, bf16]
launch:
  heuristic:
    kind: pointwise
    blocks: {BLOCK: N}
test:
  reference: backward_references.py:gelu
  cases:
    - {N: 1000000}
    - {N: 8193, APPROXIMATE: true}
  ranges:
    x: [-6, 6]
