version: 1
name: linear
doc: x @ weight.T + bias, accumulated in float32. The bias is optional.
source: linear.tile
types:
  T: [f32, f16, bf16]
launch:
  grid:
    - cdiv(M, BM)
    - cdiv(N, BN)
  constants: {BM: 64, BN: 64, BK: 32}
  cpu:
    constants: {BM: 256, BN: 256, BK: 128}
test:
  reference: references.py:linear
  cases:
    - {M: 512, N: 3072, K: 768}
    - {M: 257, N: 131, K: 301, bias: none}
