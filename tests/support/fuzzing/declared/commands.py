"""`tests/fuzz.py declared ...`"""

import os
import re
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from unittest.mock import patch

from support.fuzzing.declared.checks import FAMILIES, Refused, case_of, check_alone
from support.fuzzing.declared.kernels import SEEDS_OF_A_PROCESS
from support.fuzzing.declared.shrink import shrink
from support.fuzzing.isolation import UNFIT, verdicts


@contextmanager
def _own_cache():
    """Nobody needs these kernels again."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, TILERY_CACHE_DIR=folder):
        yield


def _check_seed(family, seed):
    check_alone(*case_of(family, seed))


def campaign(family, seeds, patience):
    """Gives each seed with "passed", "failed", "refused" or "unfit", and what went wrong."""
    for _, batch in groupby(seeds, lambda seed: seed // SEEDS_OF_A_PROCESS):
        with _own_cache():
            for seed, found in verdicts(partial(_check_seed, family), list(batch), patience):
                if found in (None, UNFIT):
                    yield seed, found or "passed", ""
                else:
                    yield seed, "refused" if found.startswith(Refused.__name__) else "failed", found


def _headline(found):
    """What stays the same while a case shrinks."""
    code = re.search(r"error\[[\w-]+\]", found)
    return found.partition("\n")[0].strip() + (f" {code[0]}" if code else "")


def _run(options):
    seeds, counts = range(options.first, options.first + options.count), Counter()
    deadline = time.monotonic() + options.seconds
    for seed, outcome, found in campaign(options.family, seeds, options.patience):
        counts[outcome] += 1
        if found:
            print(f"seed {seed} {outcome}: {_headline(found)}", flush=True)
        if time.monotonic() > deadline:
            break
    totals = ", ".join(f"{counts[x]} {x}" for x in ("passed", "failed", "refused", "unfit"))
    print(f"{totals}; the next seed is {options.first + counts.total()}")
    return counts["failed"] > 0


def _show(options):
    case, target = case_of(options.family, options.seed)
    print(case.script(target), end="")
    return False


def _shrink(options):
    case, target = case_of(options.family, options.seed)

    def fault_of(each):
        ((_, found),) = verdicts(partial(check_alone, target=target), [each], options.patience)
        return found or ""

    with _own_cache():
        if not (wanted := _headline(fault_of(case))):
            sys.exit(f"seed {options.seed} shows no fault on {target}")
        case = shrink(case, lambda each: _headline(fault_of(each)) == wanted)
        print(case.script(target), end="")
        print(fault_of(case), file=sys.stderr)
    return False


def add_commands(parser):
    commands = parser.add_subparsers(required=True)
    for name, action in {"run": _run, "show": _show, "shrink": _shrink}.items():
        command = commands.add_parser(name)
        command.set_defaults(action=action)
        command.add_argument("family", choices=FAMILIES)
        if action is not _run:
            command.add_argument("seed", type=int)
    running = commands.choices["run"]
    running.add_argument("--first", type=int, default=0, help="the first seed")
    running.add_argument("--count", type=int, default=1000)
    running.add_argument("--seconds", type=float, default=float("inf"), help="stop after so long")
