version: 1
name: paged_attention
doc: >
  Attention for one new token a sequence, over a cache in pages of [tokens, heads, features].
  `table` lists each sequence's pages, and `lengths` counts its tokens.
source: paged_attention.tile
declared: paged_attention_declared
types:
  T: [f32, f16, bf16]
  I: [i32, i64]
require:
  - G > 0 and H % G == 0
  - S > 0 and D > 0
launch:
  grid: [B, G]
  constants: {R: H // G, BN: 64}
  tune:
    key: [H // G, D, S]
    space: {BN: [16, 32, 64, 128, 256], num_warps: [2, 4, 8]}
  cuda:
    constants:
      BN: where(T == f32, 32, 64)
    num_stages: 2
  cpu:
    tune:
      key: [H // G, D, S]
      space: {BN: [16, 32, 64, 128, 256]}
test:
  reference: references.py:paged_attention
  cases:
    - {B: 8, H: 32, G: 8, D: 128, E: 128, P: 512, S: 16, W: 64}
    - {B: 3, H: 6, G: 2, D: 24, E: 40, P: 11, S: 13, W: 7}
  ranges:
    table: [0, "max(P - 1, 0)"]
    lengths: [0, "where(P > 0, W * S, 0)"]
