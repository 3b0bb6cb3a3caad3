version: 1
name: column_sum
doc: The sum over all axes but the last, accumulated in float32.
source: column_sum.tile
types:
  T: [f32, f16, bf16]
params:
  x: T[...M, N]
  y: out T[N]
steps:
  - kernel: sum_bands
    launch:
      grid:
        - cdiv(N, BN)
        - P
      constants:
        BM: 16
        BN: min(next_power_of_2(N), 128)
        P: min(cdiv(M, 8 * BM), 128)
      cpu:
        constants:
          BM: 8
          BN: min(next_power_of_2(N), 4096)
          P: min(cdiv(M, 8 * BM), 32)
  - kernel: sum_parts
    launch:
      grid:
        - cdiv(N, BN)
      constants: {BM: 16, BN: 64}
      cpu:
        constants: {BM: 8, BN: 1024}
test:
  reference: references.py:column_sum
  cases:
    - {M: 4000, N: 3000}
    - {M: 131, N: 257}
