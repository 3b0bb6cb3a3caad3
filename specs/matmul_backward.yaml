version: 1
name: matmul_backward
doc: The gradients of `matmul`. Each goes to an array that is passed.
source: product_backward.tile
types:
  T: [f32, f16, bf16]
test:
  reference: backward_references.py:matmul
  cases:
    - {M: 1024, N: 1024, K: 1024}
    - {M: 257, N: 131, K: 301}
