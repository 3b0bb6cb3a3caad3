version: 1
name: transpose
doc: A contiguous copy with the last two axes swapped.
source: transpose.tile
declared: transpose_declared
types:
  T: [f32, f16, bf16, f64, i8, u8, i32, i64]
launch:
  heuristic:
    kind: pointwise
    hint: square
    blocks: {BM: M, BN: N}
    batch: B
  grid:
    - B * cdiv(M, BM)
    - cdiv(N, BN)
test:
  reference: numpy:matrix_transpose
  cases:
    - {B: 1, M: 3000, N: 2000}
    - {B: 2, M: 131, N: 37}
  rtol: 0
  atol: 0
