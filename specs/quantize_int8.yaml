version: 1
name: quantize_int8
doc: >-
  Rounds a weight to the nearest int8, with a scale for each row, and packs it for `linear_int8`.
  `weight[n, k]` stands for `packed[n // 128, k, n % 128] * scales[n]`.
source: quantized.tile
types:
  T: [f32, f16, bf16]
test:
  reference: references.py:quantize_int8
  cases:
    - {N: 512, K: 768}
    - {N: 131, K: 301}
