version: 1
name: sum_of_peaks
source: kernels.tile
params:
  x: f32[...N]
  result: out f32[] = 0
steps:
  - kernel: peaks
    launch: {grid: P, constants: {BLOCK: 4}}
  - kernel: total
    launch: {grid: 1}
    bind: {p: parts, n: "cdiv(N, 4)"}
