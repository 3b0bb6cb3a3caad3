version: 1
name: cross_entropy_backward
doc: The gradient of `cross_entropy`.
source: cross_entropy_backward.tile
types:
  T: [f32, f16, bf16]
  I: [i64, i32]
launch:
  cuda:
    # Few long rows fill a GPU only if each has many threads.
    tiles:
      n: min(next_power_of_2(N), where(M <= 512 and N > 4096, 4096, 1024))
    num_warps: where(M <= 512 and N > 4096, 16, 4)
test:
  reference: backward_references.py:cross_entropy
  cases:
    - {M: 256, N: 32000}
    - {M: 5, N: 4099, I: i32}
  ranges:
    logits: [-8, 8]
    labels: [-1, N]
