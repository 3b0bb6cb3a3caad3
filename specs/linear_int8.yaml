version: 1
name: linear_int8
doc: >
  x @ weight.T + bias, for a weight from `quantize_int8`. It is accumulated in float32, and x is not
  rounded. The bias is optional.
source: quantized.tile
declared: linear_int8_declared
types:
  T: [f32, f16, bf16]
launch:
  grid: ["cdiv(M, BM)", "cdiv(N, BN)"]
  cpu:
    constants: {BM: "min(next_power_of_2(M), 256)", BN: 128, BK: 64}
  cuda:
    constants: {BM: "where(M <= 16, 16, 64)", BN: "where(M <= 16, 32, 128)", BK: 64}
test:
  reference: references.py:linear_int8
  cases:
    - {M: 1, N: 3072, K: 768}
    - {M: 67, N: 131, K: 301, bias: none}
  ranges:
    packed: [-128, 127]
