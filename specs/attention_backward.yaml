version: 1
name: attention_backward
doc: >-
  The gradients of `attention`. That of the bias goes to an array that is passed. `peaks` and
  `totals` are those of the forward kernel, and are computed again if they are left out.
source: attention_backward.tile
types:
  T: [f32, f16, bf16]
params:
  q: T[...B, H, S, const D]
  k: T[...B, G, L, const D]
  v: T[...B, G, L, const E]
  o: T[...B, H, S, const E]
  grad_o: T[...B, H, S, const E]
  bias: T[...B|1, H|1, S|1, L] = none
  scale: f32 = 1 / sqrt(D)
  offset: i64 = 0
  peaks: f32[...B, H, S] = none
  totals: f32[...B, H, S] = none
  grad_q: out T[...B, H, S, const D]
  grad_k: out T[...B, G, L, const D]
  grad_v: out T[...B, G, L, const E]
  grad_bias: out T[...B, H, S, L] = none
  CAUSAL: const = false
  ATOMIC: const = false
require:
  - H == G or (G > 0 and H % G == 0)
  - (peaks is none) == (totals is none)
steps:
  - kernel: attention_queries
    launch:
      heuristic: &by_queries
        kind: template
        blocks: {BM: S}
        reduce: {BN: L}
        batch: [H, B]
        width: 2 * (D + E)
      cuda: {when: not ATOMIC or grad_bias is not none}
  - kernel: attention_rows
    launch:
      heuristic: *by_queries
      cpu: {when: false}
      when: &atomic ATOMIC and grad_bias is none
  - kernel: attention_keys
    launch:
      heuristic:
        kind: template
        blocks: {BN: L}
        reduce: {BM: S}
        batch: [G, B]
        width: 2 * (D + E)
      cuda:
        # Two accumulators leave few registers for the scores.
        constants:
          BM: where(D + E > 128 or T == f32, 16, 32) * where(T != f32 and bias is none, 2, 1)
        num_warps: where(T == f32, 8, 4)
  - kernel: scale_sums
    launch:
      cpu: {when: false}
      when: *atomic
test:
  reference: backward_references.py:attention
  cases:
    - {B: 1, H: 8, G: 8, S: 1024, L: 1024, D: 64, E: 64, bias: none, grad_bias: none, CAUSAL: true, peaks: none, totals: none}
    - {B: 1, H: 2, G: 1, S: 256, L: 320, D: 128, E: 128, grad_bias: none, ATOMIC: true}
    - {B: 2, H: 4, G: 2, S: 131, L: 157, D: 24, E: 40, peaks: none, totals: none}
  ranges:
    peaks: [4, 5]
    totals: [1, 2]
