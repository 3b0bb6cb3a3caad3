version: 1
name: matmul
doc: Matrix product, accumulated in float32. Leading axes of `a` count as rows.
source: matmul.tile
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
  reference: numpy:matmul
  cases:
    - {M: 1024, N: 1024, K: 1024}
    - {M: 257, N: 131, K: 301}
