version: 1
name: add_backward
doc: The gradients of `add`.
source: add_backward.tile
types:
  T: [f32, f16, bf16, f64]
launch:
  heuristic:
    kind: pointwise
    blocks: {BLOCK: N}
test:
  reference: backward_references.py:add
  cases:
    - {N: 4000000}
    - {N: 16385}
  rtol: 0
  atol: 0
