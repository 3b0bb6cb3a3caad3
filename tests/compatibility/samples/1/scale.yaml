version: 1
name: scale
doc: Scales rows, and adds a bias.
source: kernels.tile
types:
  T: [f32, f16]
require:
  - BLOCK % 4 == 0
launch:
  grid: [M, cdiv(N, BLOCK)]
  constants: {BLOCK: 16}
  tune:
    key: [next_power_of_2(N)]
    space: {BLOCK: [4, 16]}
  cuda:
    constants: {BLOCK: 64}
    num_warps: 1
    num_stages: 1
backward: scale_backward.yaml
test:
  cases:
    - {M: 3, N: 20, bias: none}
  ranges:
    x: [-1, 1]
  rtol: {f32: 1e-6, f16: 1e-3}
  atol: 1e-3
