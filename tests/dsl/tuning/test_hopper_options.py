"""The tuner offers producer warps and what builds on them, on sm_90 alone."""

from dataclasses import replace

import pytest

import tilery
from tilery.plan.tuned import fitted
from tilery.tiling.gpu import HOPPER_OPTIONS
from tilery.tuning import search
from tilery.tuning.tiles import TileSearch

SIZES = {"M": 128, "N": 64, "K": 128, "T": tilery.language.float16}
DECLARED = """kernel k(a: f16[M, K], b: f16[K, N], out c: f16[M, N]) {
    axis m < M, n < N, k < K
    c[m, n] = sum(a[m, k] * b[k, n], k)
}"""


def switches(candidates):
    values = ({name: each.term for name, each in c.items()} for c in candidates)
    return {tuple(v.get(name, off) for name, (off, _) in HOPPER_OPTIONS.items()) for v in values}


OFF = {(0, 0, 1)}
ALL = OFF | {(1, persists, blocks) for persists in (0, 1) for blocks in (1, 2)}


@pytest.mark.parametrize(("model", "expected"), [("sm_80", OFF), ("sm_90", ALL)])
def test_the_candidates_of_a_heuristic(model, expected):
    tuning = search.Search(tilery.ops.matmul.dispatcher.spec, 0, f"sim:{model}", SIZES, {})
    assert switches(tuning._untried) == expected


@pytest.mark.parametrize(("model", "expected"), [("sm_80", OFF), ("sm_90", {(1, 1, 2)})])
def test_a_declared_product_takes_each_switch_that_helps(monkeypatch, model, expected):
    def seconds(_, settings):
        return 0.5 ** len(settings.keys() & HOPPER_OPTIONS)

    monkeypatch.setattr(TileSearch, "_measure", seconds)
    sizes = {name: SIZES[name] for name in "MNK"}
    tuning = TileSearch(tilery.loads(DECLARED).k.dispatcher.spec, 0, f"sim:{model}", sizes, {})
    tuning.tuner.search(tuning._candidates(lambda: None), tuning._measure, 600)
    assert switches([tuning.tuner.ranking[0].candidate]) == expected


def test_a_winner_counts_with_these_options_or_without():
    spec = fitted(tilery.ops.matmul.dispatcher.spec, "sim:sm_90")
    tuning = search.Search(spec, 0, "sim:sm_90", SIZES, {})
    winner = tuning.entry(tuning._untried[0])
    older = {name: text for name, text in winner.settings.items() if name not in HOPPER_OPTIONS}
    assert len(older) == len(winner.settings) - 3
    assert spec.tune_of(winner, "cuda") and spec.tune_of(replace(winner, settings=older), "cuda")
