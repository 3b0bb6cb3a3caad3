version: 1
name: embedding
doc: The table's row for each id. An id outside the table gives zeros.
source: embedding.tile
backward: embedding_backward.yaml
types:
  T: [f32, f16, bf16]
  I: [i64, i32]
launch:
  heuristic:
    kind: pointwise
    blocks: {BM: M, BD: D}
test:
  reference: references.py:embedding
  cases:
    - {M: 4096, V: 8000, D: 768}
    - {M: 37, V: 11, D: 131, I: i32}
  ranges:
    ids: [-1, V]
  rtol: 0
  atol: 0
