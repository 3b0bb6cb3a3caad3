version: 1
name: embedding_backward
doc: The gradient of `embedding` for a table of V rows, in float32.
source: embedding_backward.tile
types:
  T: [f32, f16, bf16]
  I: [i64, i32]
launch:
  heuristic:
    kind: pointwise
    blocks: {BM: M, BD: D}
  cpu:
    # One program has all rows of its columns, so the sums are the same in every run.
    grid:
      - 1
      - cdiv(D, BD)
    constants: {BM: 8, BD: 64}
test:
  reference: backward_references.py:embedding
  cases:
    - {M: 4096, V: 8000, D: 768}
    - {M: 37, V: 11, D: 131, I: i32}
  ranges:
    ids: [-1, V]
