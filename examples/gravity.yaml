version: 1
name: gravity
source: gravity.tile
test:
  reference: references.py:gravity
  cases:
    - {N: 2000}
  ranges:
    mass: [0, 1]
