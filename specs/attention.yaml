version: 1
name: attention
doc: >-
  Scaled dot-product attention on arrays of [..., heads, positions, features], with an optional
  bias. Heads may be grouped, so G divides H. With CAUSAL, query i sees the keys up to i + offset. A
  query that sees no key gives zeros.
source: attention.tile
backward: attention_backward.yaml
types:
  T: [f32, f16, bf16]
require:
  - H == G or (G > 0 and H % G == 0)
launch:
  heuristic:
    kind: template
    blocks: {BM: S}
    reduce: {BN: L}
    batch: [H, B]
    width: D + E
test:
  reference: references.py:attention
  cases:
    - {B: 1, H: 8, G: 8, S: 1024, L: 1024, D: 64, E: 64, bias: none, CAUSAL: true}
    - {B: 2, H: 4, G: 2, S: 131, L: 157, D: 24, E: 40}
