version: 1
name: softmax
doc: Softmax over the last axis, of any length, computed in float32.
source: softmax.tile
backward: softmax_backward.yaml
types:
  T: [f32, f16, bf16]
launch:
  heuristic:
    kind: persistent_reduction
    hint: or_loop
    batch: M
    reduce: {BLOCK: N}
test:
  reference: references.py:softmax
  cases:
    - {M: 4096, N: 1000}
    - {M: 3, N: 20001}
  ranges:
    x: [-8, 8]
