version: 1
name: softmax
doc: Softmax over the last axis, of any length, computed in float32.
source: softmax.tile
types:
  T: [f32, f16, bf16]
launch:
  grid:
    - M
  constants:
    BLOCK: min(next_power_of_2(N), 8192)
test:
  reference: references.py:softmax
  cases:
    - {M: 4096, N: 1000}
    - {M: 3, N: 20001}
  ranges:
    x: [-8, 8]
