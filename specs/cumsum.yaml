version: 1
name: cumsum
doc: The running sum along the last axis, of any length. Narrow floats accumulate in float32.
source: cumsum.tile
declared: cumsum_declared
types:
  T: [f32, f16, bf16, f64, i32, i64]
params:
  x: T[...M, N]
  y: out T[...M, N]
steps:
  - kernel: total_chunks
    launch:
      heuristic:
        kind: split_scan
        batch: M
        reduce: {BLOCK: N}
        splits: CHUNKS
      grid: [M, P]
      constants:
        A: where(T == f16 or T == bf16, f32, T)
        P: CHUNKS - 1
  - kernel: scan_chunks
    launch:
      heuristic:
        kind: split_scan
        batch: [M, P + 1]
        reduce: {BLOCK: N}
test:
  reference: references.py:cumsum
  cases:
    - {M: 4096, N: 1000}
    - {M: 2, N: 50001}
