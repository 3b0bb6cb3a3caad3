"""What can be known about values before a kernel runs, for every front end and back end.

ranges.py      the bounds and divisors of integers; simplify.py builds simpler ops with them
linear.py      the one form of indices and addresses, which these four read:
  access.py      the strides and masks of a tile's rows, under guards that are tested at run time
  alignment.py   how many lanes one aligned access may move, with no guard
  write_sets.py  where a launch stores; coverage.py tells whether that is all of an array
  dependence.py  whether a launch reads an array before it writes over it
memory.py      which pointers may alias; loads.py finds the load behind a tile
placement.py   where ops stand; spin_loops.py finds the loops that wait for another program
"""
