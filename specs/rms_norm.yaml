version: 1
name: rms_norm
doc: Each row over its root mean square, times an optional weight, computed in float32.
source: rms_norm.tile
types:
  T: [f32, f16, bf16]
launch:
  grid:
    - M
  constants:
    BLOCK: min(next_power_of_2(N), 4096)
test:
  reference: references.py:rms_norm
  cases:
    - {M: 4096, N: 768}
    - {M: 3, N: 10001, weight: none, eps: 0.1}
