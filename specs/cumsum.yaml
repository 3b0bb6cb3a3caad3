version: 1
name: cumsum
doc: The running sum along the last axis, of any length. Narrow floats accumulate in float32.
source: cumsum.tile
types:
  T: [f32, f16, bf16, f64, i32, i64]
params:
  x: T[...M, N]
  y: out T[...M, N]
steps:
  - kernel: total_chunks
    launch:
      grid: [M, P]
      constants:
        A: where(T == f16 or T == bf16, f32, T)
        BLOCK: min(next_power_of_2(N), 2048)
        # Rows are split only if they are long, and too few to fill the device.
        P: max(min(N // (4 * BLOCK), PROGRAMS // M) - 1, 0)
        PROGRAMS: 512
      cpu:
        constants: {PROGRAMS: 16}
  - kernel: scan_chunks
    launch:
      grid: [M, P + 1]
      constants:
        BLOCK: min(next_power_of_2(N), 2048)
test:
  reference: references.py:cumsum
  cases:
    - {M: 4096, N: 1000}
    - {M: 2, N: 50001}
