version: 1
name: linear
doc: x @ weight.T + bias, accumulated in float32. The bias is optional.
source: linear.tile
backward: linear_backward.yaml
types:
  T: [f32, f16, bf16]
launch:
  heuristic:
    kind: template
    hint: transposed
    blocks: {BM: M, BN: N}
    reduce: {BK: K}
  cuda:
    # Rows of 128 bytes, if they can be copied in vectors. Three stages then fit every chip.
    constants:
      BK: where(T != f32 and K % 8 == 0, 64, 32)
    num_stages: 3
    tune:
      key: [next_power_of_2(M), next_power_of_2(N), next_power_of_2(K)]
      space:
        BM: [16, 64, 128, 256]
        BN: [32, 64, 128, 256]
        BK: [32, 64, 128]
        num_warps: [4, 8]
        num_stages: [2, 3, 4, 5]
test:
  reference: references.py:linear
  cases:
    - {M: 512, N: 3072, K: 768}
    - {M: 257, N: 131, K: 301, bias: none}
