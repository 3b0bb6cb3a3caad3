"""A short run of what fuzz_parsers.py does at length."""

from collections import Counter

import pytest

from support.mutation import KINDS, Corpus
from support.specs import refused
from tilery_compiler.ptx.manifest import Manifest


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return Corpus(tmp_path_factory.mktemp("corpus"), ["add", "row_sum"])


@pytest.mark.parametrize("kind", KINDS)
def test_every_file_gives_a_result_or_a_diagnostic(corpus, kind):
    verdicts = Counter(corpus.is_accepted(kind, corpus.mutant(kind, seed)) for seed in range(40))
    assert verdicts[True] and verdicts[False]


@pytest.mark.parametrize("fields", [({}, [], 32), ("k", [], "32"), ("k", ["*f3"], 32)])
def test_a_ptx_manifest_with_values_of_the_wrong_kind(fields):
    with refused("ptx-manifest"):
        Manifest.from_ptx(Manifest(*fields).to_comment())
