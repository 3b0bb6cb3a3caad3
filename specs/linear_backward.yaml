version: 1
name: linear_backward
doc: The gradients of `linear`. Each goes to an array that is passed.
source: product_backward.tile
types:
  T: [f32, f16, bf16]
test:
  reference: backward_references.py:linear
  cases:
    - {M: 512, N: 3072, K: 768}
    - {M: 257, N: 131, K: 301}
