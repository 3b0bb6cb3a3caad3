version: 1
name: conv2d
doc: >
  Two-dimensional cross-correlation of [..., channels, height, width], as in PyTorch, with an
  optional bias and zero padding.
source: conv2d.tile
declared: conv2d_declared
types:
  T: [f32, f16, bf16]
params:
  x: T[...B, C, H, W]
  weight: T[F, C, R, S]
  bias: T[F] = none
  stride: i64 = 1
  padding: i64 = 0
  dilation: i64 = 1
  y: >-
    out T[...B, F, P = (H + 2 * padding - dilation * (R - 1) - 1) // stride + 1,
    Q = (W + 2 * padding - dilation * (S - 1) - 1) // stride + 1]
require:
  - stride > 0 and dilation > 0 and padding >= 0
  - R > 0 and S > 0
steps:
  - kernel: conv2d
    launch:
      heuristic:
        kind: template
        blocks: {BF: F, BQ: Q}
        reduce: {BC: C}
        batch: [B, P]
      grid:
        - B * cdiv(P, BP)
        - cdiv(Q, BQ)
        - cdiv(F, BF)
      # Images often have three channels, and short rows. Several rows share each read of the filters.
      constants:
        BP: min(next_power_of_2(P), 256 // BQ)
        BQ: min(next_power_of_2(Q), 128)
        BC: min(next_power_of_2(C), 128)
      cpu: {prefer_declared: true}
      cuda: {when: false}
  - kernel: channels_last
    bind: {planes: x, packed: pixels}
    launch: {cpu: {when: false}}
  - kernel: channels_last
    bind: {planes: weight, packed: taps}
    launch: {cpu: {when: false}}
  - kernel: conv2d_packed
    launch:
      heuristic:
        kind: template
        hint: transposed
        blocks: {BF: F, PIXELS: P * Q}
        reduce: {BC: C}
        batch: B
      grid:
        - B * cdiv(P, PIXELS // BQ)
        - cdiv(Q, BQ)
        - cdiv(F, BF)
      constants:
        BQ: min(max(next_power_of_2(Q), 8), 64, PIXELS)
        BC: min(max(next_power_of_2(C), 16), where(T == f32, 32, 64))
        DENSE: stride == 1
      cpu: {when: false}
test:
  reference: references.py:conv2d
  cases:
    - {B: 4, C: 64, H: 56, W: 56, F: 64, R: 3, S: 3, padding: 1}
    - {B: 2, C: 3, H: 17, W: 23, F: 5, R: 2, S: 3, stride: 2, padding: 3, dilation: 2, bias: none}
