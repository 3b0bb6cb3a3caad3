version: 1
name: softmax_backward
doc: The gradient of `softmax`, from its result.
source: softmax_backward.tile
types:
  T: [f32, f16, bf16]
test:
  reference: backward_references.py:softmax
  cases:
    - {M: 4096, N: 1000}
    - {M: 3, N: 10001}
  ranges:
    y: [0, 1]
