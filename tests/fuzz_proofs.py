"""Compares the prover with brute force: `python tests/fuzz_proofs.py [COUNT [FIRST]]`."""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from support.fuzzing.indexing import compare


def main(count=2000, first=0):
    ends, failures = Counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, first + count):
            try:
                ends.update(compare(seed, Path(folder)))
            except AssertionError as error:
                failures += 1
                print(error, flush=True)
    print(f"{count} kernels, {failures} disagreements")
    for end, number in ends.most_common():
        print(f"{number:8} claims {end}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
