"""The interpreter on unoptimised IR, against the passes, the analyses and the back ends."""

from pathlib import Path

import pytest

from support.fuzzing.case import read_case
from support.fuzzing.checks import FAMILIES, Unfit, check, target_of
from support.fuzzing.kernels import random_case
from support.fuzzing.tails import random_tails
from support.gpu import GPUS

CASES = sorted((Path(__file__).parent / "cases").glob("*.ir"))


def check_or_skip(case, target):
    try:
        check(case, target)
    except Unfit as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize("seed", range(126))
def test_every_stage_of_the_cpu_agrees(seed):
    check_or_skip(random_case(seed), target_of("cpu", seed))


@pytest.mark.parametrize("target", FAMILIES["cpu"])
def test_short_tails_stay_inside_their_arrays(target):
    for seed in range(12):
        check_or_skip(random_tails(seed), target)


@pytest.mark.parametrize("seed", range(45))
def test_the_ptx_agrees(seed):
    check_or_skip(random_case(seed), target_of("cuda" if "cuda" in GPUS else "sim", seed))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_saved_case(path):
    check_or_skip(*read_case(path))
