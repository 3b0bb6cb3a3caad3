"""Random kernels, and the fuzzer that makes them."""

import runpy
from dataclasses import replace

import pytest

from support.fuzzing.declared.checks import case_of, check
from support.fuzzing.declared.shrink import shrink
from tilery.declared.oracle import scopes


@pytest.mark.parametrize("seed", range(100))
def test_the_oracle_agrees_with_plain_loops(seed, monkeypatch):
    monkeypatch.setattr(scopes, "BLOCK", 37 if seed % 2 else scopes.BLOCK)
    check(*case_of("oracle", seed))


@pytest.mark.parametrize("seed", range(25))
def test_the_cpu_agrees_with_the_oracle(seed):
    check(*case_of("cpu", seed))


@pytest.mark.parametrize("seed", range(8))
def test_the_ptx_agrees_with_the_oracle(seed):
    check(*case_of("sim", seed))


def test_a_wrong_result_is_seen():
    case, target = case_of("oracle", 1)
    with pytest.raises(AssertionError, match="differs from the loops"):
        check(replace(case, loops=case.loops + "new_y1 += 1\n"), target)


def test_a_saved_case_is_the_same_case(tmp_path):
    case, target = case_of("cpu", 3)
    (path := tmp_path / "case.py").write_text(case.script(target))
    saved = runpy.run_path(path)
    assert (saved["CASE"], saved["TARGET"]) == (case, target)


def test_shrinking_keeps_only_what_matters():
    cases = (case_of("oracle", seed)[0] for seed in range(100))
    case = next(each for each in cases if "cumsum(" in each.source and "for " in each.source)
    small = shrink(case, lambda each: "cumsum(" in each.source)
    assert "cumsum(" in small.source
    assert len(small.source) < len(case.source) / 2
    assert set(small.sizes.values()) <= {0, 1}
