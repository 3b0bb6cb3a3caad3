version: 1
name: conv2d
doc: >
  Two-dimensional cross-correlation of [..., channels, height, width], as in PyTorch, with an
  optional bias and zero padding.
source: conv2d.tile
declared: conv2d_declared
types:
  T: [f32, f16, bf16]
require:
  - stride > 0 and dilation > 0 and padding >= 0
  - R > 0 and S > 0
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
  constants: {BP: 1}
  cuda:
    # Operands are gathered lane by lane, so each read should serve as large a tile as there is.
    constants:
      BF: min(max(next_power_of_2(F), 16), 128)
      BP: where(T != f32 and B * P * Q >= 65536, 256, 64) // BQ
      BQ: min(max(next_power_of_2(Q), 16), 64)
      BC: where(C > 16, 32, 16)
    num_warps: where(BF * BP * BQ >= 8192, 8, 4)
  cpu:
    prefer_declared: true
    # Images often have three channels, and short rows. Several rows share each read of the filters.
    constants:
      BP: min(next_power_of_2(P), 256 // BQ)
      BQ: min(next_power_of_2(Q), 128)
      BC: min(next_power_of_2(C), 128)
test:
  reference: references.py:conv2d
  cases:
    - {B: 4, C: 64, H: 56, W: 56, F: 64, R: 3, S: 3, padding: 1}
    - {B: 2, C: 3, H: 17, W: 23, F: 5, R: 2, S: 3, stride: 2, padding: 3, dilation: 2, bias: none}
