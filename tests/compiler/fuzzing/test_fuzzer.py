"""The fuzzer finds planted bugs, shrinks what it finds, and outlives the kernel under test."""

import os
import signal
import time
from functools import partial

import pytest

import fuzz
from support.fuzzing.case import read_case
from support.fuzzing.checks import check_seed
from support.fuzzing.isolation import UNFIT, verdicts
from support.fuzzing.kernels import random_case
from support.fuzzing.planted import BUGS, planted

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

#: A seed that finds each bug, which spares the search unless the generator has changed.
KNOWN_SEEDS = {
    "hoist-loads": 612,
    "merge-any-attributes": 40,
    "carry-sums-as-differences": 3,
    "ranges-never-wrap": 1,
    "groups-start-anywhere": 5,
    "widening-is-free": 28,
    "indices-never-wrap": 65,
    "arguments-never-overlap": 389,
    "loads-never-go-stale": 9,
    "fuse-any-loops": 65,
    "load-gaps-without-masks": 152,
    "stream-zeros": 17,
    "store-one-lane-early": 4,
    "drifts-never-wrap": 1031,
    "no-barriers": 2,
    "padding-takes-part": 17,
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found(bug):
    run = partial(check_seed, "sim" if "nvidia" in BUGS[bug][0] else "cpu")
    with planted(bug):
        results = verdicts(run, range(KNOWN_SEEDS[bug], 5000), patience=60)
        seed = next(seed for seed, found in results if found and found != UNFIT)
        results.close()
    run(seed)


def test_a_fault_is_reported_shrunk_and_replayed(tmp_path, capsys):
    bug, path = ["--plant", "carry-sums-as-differences"], tmp_path / "case.ir"
    assert fuzz.main([*bug, "run", "cpu", "--first", "3", "--count", "1"])
    assert capsys.readouterr().out.startswith("seed 3 on cpu")
    assert not fuzz.main([*bug, "shrink", "cpu", "3"])
    path.write_text(capsys.readouterr().out)
    small, whole = (
        list(case.function.body.walk()) for case in (read_case(path)[0], random_case(3))
    )
    assert len(small) < len(whole) / 2
    assert fuzz.main([*bug, "replay", str(path)])
    assert not fuzz.main(["replay", str(path)])


def test_a_child_need_not_be_forked(monkeypatch):
    monkeypatch.setattr("support.fuzzing.isolation.FORKS", False)
    assert fuzz.fault_of(random_case(3), "cpu", patience=60) is None
    assert not fuzz.main(["declared", "run", "oracle", "--count", "1"])


def test_a_crash_or_a_hang_is_only_one_more_verdict():
    def run(item):
        if item == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60 if item == "hang" else 0)

    found = dict(verdicts(run, ["first", "crash", "hang", "last"], patience=2))
    assert found == {"first": None, "crash": "crash: SIGKILL", "hang": "hang", "last": None}
