version: 1
name: attention
doc: >-
  Scaled dot-product attention on arrays of [..., heads, positions, features], with an optional
  bias. Heads may be grouped, so G divides H. With CAUSAL, query i sees the keys up to i + offset. A
  query that sees no key gives zeros. With ATOMIC, a GPU sums the gradient of q in no fixed order,
  which saves two products of seven.
source: attention.tile
backward: attention_backward.yaml
types:
  T: [f32, f16, bf16]
params:
  q: T[...B, H, S, const D]
  k: T[...B, G, L, const D]
  v: T[...B, G, L, const E]
  bias: T[...B|1, H|1, S|1, L] = none
  scale: f32 = 1 / sqrt(D)
  offset: i64 = 0
  o: out T[...B, H, S, const E]
  CAUSAL: const = false
  ATOMIC: const = false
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
