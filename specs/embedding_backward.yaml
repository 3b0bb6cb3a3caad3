version: 1
name: embedding_backward
doc: The gradient of `embedding` for a table of V rows, in float32.
source: embedding_backward.tile
types:
  T: [f32, f16, bf16]
  I: [i64, i32]
test:
  reference: backward_references.py:embedding
  cases:
    - {M: 4096, V: 8000, D: 768}
    - {M: 37, V: 11, D: 131, I: i32}
  ranges:
    ids: [-1, V]
