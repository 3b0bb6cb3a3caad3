version: 1
name: matmul_int8
doc: The exact product of int8 matrices, as int32. Leading axes of `a` count as rows.
source: matmul_int8.tile
launch:
  heuristic:
    kind: template
    blocks: {BM: M, BN: N}
    reduce: {BK: K}
  cuda:
    # Bytes that are not aligned take a register each on their way.
    constants:
      BK: where(K % 16 == 0 and N % 16 == 0, 128, 32)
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
  reference: references.py:matmul_int8
  cases:
    - {M: 512, N: 512, K: 512}
    - {M: 67, N: 131, K: 259}
  ranges:
    a: [-128, 127]
    b: [-128, 127]
