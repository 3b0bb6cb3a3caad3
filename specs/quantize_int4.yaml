version: 1
name: quantize_int4
doc: >-
  Rounds a weight to the nearest of 16 levels, with a scale and an offset for each GROUP elements of
  a row, and packs it for `linear_int4`. With `q = k // GROUP`, `weight[n, k]` stands for `level *
  scales[q, n] + offsets[q, n]`. The level is in `packed[n // 128, q, k % H, n % 128]`: the low 4
  bits in a group's first half, and the high 4 in its second.
source: quantized.tile
types:
  T: [f32, f16, bf16]
require:
  - GROUP == 32 or GROUP == 64 or GROUP == 128 or GROUP == 256
  - K % GROUP == 0
test:
  reference: references.py:quantize_int4
  cases:
    - {N: 512, K: 768}
    - {N: 131, K: 96, GROUP: 32}
