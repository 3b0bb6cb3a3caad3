version: 1
name: layer_norm
doc: Layer normalisation over the last axis, with an optional weight and bias, computed in float32.
source: layer_norm.tile
backward: layer_norm_backward.yaml
types:
  T: [f32, f16, bf16]
launch:
  heuristic:
    kind: reduction
    hint: inner
    batch: M
    reduce: {BLOCK: N}
test:
  reference: references.py:layer_norm
  cases:
    - {M: 4096, N: 768}
    - {M: 3, N: 10001, weight: none, bias: none, eps: 0.1}
