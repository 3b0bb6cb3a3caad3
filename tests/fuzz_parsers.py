"""Gives mutated files to the readers, and names the seeds that end in no result or diagnostic.

python tests/fuzz_parsers.py tile --first 0 --count 1000
python tests/fuzz_parsers.py tile --first 417 --show
"""

import argparse
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from support.mutation import KINDS, Corpus

MOST_BYTES, MOST_SECONDS = 4 << 30, 5


class Hang(BaseException):
    pass


def give_up(*_):
    raise Hang


def outcome(corpus, kind, seed):
    text = corpus.mutant(kind, seed)
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        return "accepted" if corpus.is_accepted(kind, text) else "refused"
    except (Exception, Hang) as error:
        frames = traceback.extract_tb(error.__traceback__)[-3:]
        places = " ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        print(f"{kind} {seed}: {error!r:.150} at {places}", flush=True)
        return "failed"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after so long")
    parser.add_argument("--ops", nargs="+", help="the library's ops to start from; by default, all")
    parser.add_argument("--show", action="store_true", help="only print the first seed's file")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGPROF, give_up)
    counts, deadline = Counter(), time.monotonic() + options.seconds
    with tempfile.TemporaryDirectory() as folder:
        corpus = Corpus(Path(folder), options.ops)
        if options.show:
            return print(corpus.mutant(options.kind, options.first), end="")
        while counts.total() < options.count and time.monotonic() < deadline:
            counts[outcome(corpus, options.kind, options.first + counts.total())] += 1
    totals = ", ".join(f"{counts[name]} {name}" for name in ("accepted", "refused", "failed"))
    print(f"{options.kind}: {totals}; the next seed is {options.first + counts.total()}")
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
