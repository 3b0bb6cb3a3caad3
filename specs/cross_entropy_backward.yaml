version: 1
name: cross_entropy_backward
doc: The gradient of `cross_entropy`.
source: cross_entropy_backward.tile
types:
  T: [f32, f16, bf16]
  I: [i64, i32]
launch:
  heuristic:
    kind: reduction
    hint: inner
    batch: M
    reduce: {BLOCK: N}
test:
  reference: backward_references.py:cross_entropy
  cases:
    - {M: 256, N: 32000}
    - {M: 5, N: 4099, I: i32}
  ranges:
    logits: [-8, 8]
    labels: [-1, N]
