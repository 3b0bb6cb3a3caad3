version: 1
name: linear_int4
doc: >
  x @ weight.T + bias, for a weight from `quantize_int4`. It is accumulated in float32, and x is not
  rounded. The bias is optional.
source: quantized.tile
declared: linear_int4_declared
types:
  T: [f32, f16, bf16]
  S: [f32, f16, bf16]
require:
  - K == 2 * H * Q
launch:
  grid: ["cdiv(M, BM)", "cdiv(N, BN)"]
  cpu:
    constants: {BM: "min(next_power_of_2(M), 256)", BN: 128}
  cuda:
    constants: {BM: "where(M <= 16, 16, 64)", BN: "where(M <= 16, 32, 128)"}
test:
  reference: references.py:linear_int4
  cases:
    - {M: 1, N: 3072, K: 768, Q: 6, H: 64}
    - {M: 67, N: 131, K: 96, Q: 3, H: 16, bias: none}
  ranges:
    packed: [0, 255]
