"""Runs random kernels through the compiler, and names the seeds that show a fault.

python tests/fuzz.py run cpu --first 0 --count 1000
python tests/fuzz.py shrink cpu 417 > case.ir
python tests/fuzz.py replay case.ir
python tests/fuzz.py declared run cpu --first 0 --count 1000
python tests/fuzz.py declared shrink cpu 417 > case.py
"""

import argparse
import sys
import time
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from support.fuzzing.case import read_case
from support.fuzzing.checks import FAMILIES, check, check_seed, target_of
from support.fuzzing.declared.commands import add_commands
from support.fuzzing.isolation import UNFIT, verdicts
from support.fuzzing.kernels import random_case
from support.fuzzing.planted import BUGS, planted
from support.fuzzing.shrink import shrink
from support.systems import FORKS


def run(options):
    seeds, counts = range(options.first, options.first + options.count), Counter()
    deadline = time.monotonic() + options.seconds
    for seed, found in verdicts(
        partial(check_seed, options.family, scale=options.scale), seeds, options.patience
    ):
        counts["unfit" if found == UNFIT else "failed" if found else "passed"] += 1
        if found and found != UNFIT:
            target = target_of(options.family, seed)
            print(f"seed {seed} on {target}: {found.splitlines()[0]}", flush=True)
        if time.monotonic() > deadline:
            break
    totals = ", ".join(f"{counts[name]} {name}" for name in ("passed", "failed", "unfit"))
    print(f"{totals}; the next seed is {options.first + counts.total()}")
    return counts["failed"] > 0


def fault_of(case, target, patience):
    ((_, found),) = verdicts(partial(check, target=target), [case], patience)
    return None if found == UNFIT else found


def shrink_seed(options):
    case, target = random_case(options.seed, options.scale), target_of(options.family, options.seed)

    def kind(each):
        return (fault_of(each, target, options.patience) or "").partition("\n")[0]

    if not (wanted := kind(case)):
        sys.exit(f"seed {options.seed} shows no fault on {target}")
    case = shrink(case, lambda each: kind(each) == wanted)
    print(case.text(target), end="")
    print(fault_of(case, target, options.patience), file=sys.stderr)
    return False


def replay(options):
    found = fault_of(*read_case(options.file), options.patience)
    print(found or "no fault")
    return bool(found)


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--patience", type=float, default=60, help="seconds that make a hang")
    parser.add_argument("--plant", choices=BUGS, help="a bug to put in the compiler meanwhile")
    parser.add_argument("--scale", type=int, default=1, help="makes kernels so many times longer")
    commands = parser.add_subparsers(required=True)
    for name, action in {"run": run, "shrink": shrink_seed, "replay": replay}.items():
        commands.add_parser(name).set_defaults(action=action)
    running, shrinking, replaying = commands.choices.values()
    running.add_argument("family", choices=FAMILIES)
    running.add_argument("--first", type=int, default=0, help="the first seed")
    running.add_argument("--count", type=int, default=1000)
    running.add_argument("--seconds", type=float, default=float("inf"), help="stop after so long")
    shrinking.add_argument("family", choices=FAMILIES)
    shrinking.add_argument("seed", type=int)
    replaying.add_argument("file", type=Path)
    add_commands(commands.add_parser("declared", help="the same for declared kernels"))
    options = parser.parse_args(words)
    if options.plant and not FORKS:
        parser.error("a planted bug reaches the child process only through a fork")
    with planted(options.plant) if options.plant else nullcontext():
        return options.action(options)


if __name__ == "__main__":
    sys.exit(main())
