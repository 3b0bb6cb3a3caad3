version: 1
name: matmul_int8
doc: The exact product of int8 matrices, as int32. Leading axes of `a` count as rows.
source: matmul_int8.tile
launch:
  grid:
    - cdiv(M, BM)
    - cdiv(N, BN)
  constants: {BM: 64, BN: 64, BK: 64}
  cpu:
    constants: {BM: 256, BN: 256, BK: 128}
test:
  reference: references.py:matmul_int8
  cases:
    - {M: 512, N: 512, K: 512}
    - {M: 67, N: 131, K: 259}
  ranges:
    a: [-128, 127]
    b: [-128, 127]
