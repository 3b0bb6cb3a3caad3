"""A short run of what fuzz_parsers.py does at length."""

from collections import Counter

import pytest

from support.mutation import KINDS, Corpus


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return Corpus(tmp_path_factory.mktemp("corpus"), ["add", "row_sum"])


@pytest.mark.parametrize("kind", KINDS)
def test_every_file_gives_a_result_or_a_diagnostic(corpus, kind):
    seeds = range(200 if kind == "ir" else 40)  # Only about one mutant of IR in 20 is valid.
    verdicts = Counter(corpus.is_accepted(kind, corpus.mutant(kind, seed)) for seed in seeds)
    assert verdicts[True] and verdicts[False]
