version: 1
name: matmul_backward
doc: The gradients of `matmul`. Each goes to an array that is passed.
source: product_backward.tile
types:
  T: [f32, f16, bf16]
params:
  a: T[...M, K]
  b: T[K, N]
  grad_c: T[...M, N]
  grad_a: out T[...M, K] = none
  grad_b: out T[K, N] = none
steps:
  - kernel: times_trans
    bind: {a: grad_c, c: grad_a}
    launch:
      heuristic:
        kind: template
        hint: transposed
        blocks: {BM: M, BN: N}
        reduce: {BK: K}
  - kernel: trans_times
    bind: {b: grad_c, c: grad_b}
    launch:
      heuristic:
        kind: template
        blocks: {BM: M, BN: N}
        reduce: {BK: K}
test:
  reference: backward_references.py:matmul
  cases:
    - {M: 1024, N: 1024, K: 1024}
    - {M: 257, N: 131, K: 301}
