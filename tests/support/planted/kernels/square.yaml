version: 1
name: square
source: square.tile
types: {T: [f32, f16]}
launch: {grid: cdiv(N, BLOCK), constants: {BLOCK: 64}}
