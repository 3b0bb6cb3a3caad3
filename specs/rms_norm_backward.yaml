version: 1
name: rms_norm_backward
doc: The gradients of `rms_norm`. That of the weight goes to an array that is passed.
source: norm_backward.tile
types:
  T: [f32, f16, bf16]
params:
  x: T[...M, N]
  grad_y: T[...M, N]
  weight: T[N] = none
  eps: f32 = 1e-6
  grad_x: out T[...M, N]
  grad_weight: out T[N] = none
steps:
  - kernel: norm_rows
    bind: {CENTRED: false}
    launch:
      heuristic:
        kind: reduction
        hint: inner
        batch: M
        reduce: {BLOCK: N}
  - kernel: norm_bands
    launch:
      heuristic:
        kind: reduction
        hint: outer
        blocks: {BN: N}
        reduce: {BM: M}
        splits: P
      grid:
        - where(grad_weight is none, 0, cdiv(N, BN))
        - P
  - kernel: norm_totals
    launch:
      heuristic:
        kind: reduction
        hint: tiny_outer
        blocks: {BN: N}
        reduce: {BM: P}
test:
  reference: backward_references.py:rms_norm
  cases:
    - {M: 4096, N: 768}
    - {M: 3, N: 10001, weight: none, eps: 0.1}
