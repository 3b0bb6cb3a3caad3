version: 1
name: rms_norm
doc: Each row over its root mean square, times an optional weight, computed in float32.
source: rms_norm.tile
backward: rms_norm_backward.yaml
types:
  T: [f32, f16, bf16]
launch:
  heuristic:
    kind: reduction
    hint: inner
    batch: M
    reduce: {BLOCK: N}
test:
  reference: references.py:rms_norm
  cases:
    - {M: 4096, N: 768}
    - {M: 3, N: 10001, weight: none, eps: 0.1}
