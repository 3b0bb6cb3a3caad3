version: 1
name: row_sums
source: sums.tile
types: {T: [f32, f16]}
launch:
  cuda: {tiles: {m: 4, n: "min(next_power_of_2(N), 1024)"}, num_warps: 8}
