version: 1
name: column_sum
doc: The sum over all axes but the last, accumulated in float32.
source: column_sum.tile
declared: column_sum_declared
types:
  T: [f32, f16, bf16]
params:
  x: T[...M, N]
  y: out T[N]
steps:
  - kernel: sum_bands
    launch:
      heuristic:
        kind: reduction
        hint: outer
        blocks: {BN: N}
        reduce: {BM: M}
        splits: P
  - kernel: sum_parts
    launch:
      heuristic:
        kind: reduction
        hint: tiny_outer
        blocks: {BN: N}
        reduce: {BM: P}
test:
  reference: references.py:column_sum
  cases:
    - {M: 4000, N: 3000}
    - {M: 131, N: 257}
