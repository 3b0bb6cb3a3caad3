version: 1
name: matrix_product
source: kernels.tile
kernel: product
launch:
  heuristic:
    kind: template
    hint: default
    blocks: {BM: M, BN: N}
    reduce: {BK: K}
test:
  reference: numpy:matmul
