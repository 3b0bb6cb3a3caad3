"""Frozen weights are packed once, for whichever kernel runs."""

import pytest

pytest.importorskip("torch")
import torch
from torch import nn

from tilery.inductor import matrices, panels
from tilery.inductor.constants import PackedWeights

OURS = {"options": {"products": "tilery"}}


@pytest.fixture(autouse=True)
def frozen():
    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        yield


def network():
    images = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1)
    more = nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(16, 16, 3, 2, groups=16), nn.Conv2d(16, 8, 1)
    return nn.Sequential(*images, *more, nn.Flatten(), nn.Linear(128, 20), nn.SiLU()).eval()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_frozen_model(dynamic, raced, launched, monkeypatch):
    (compiled, allowed), model = raced, network()
    function = compiled(model, dynamic=dynamic)
    torch.testing.assert_close(function(x := torch.randn(5, 3, 10, 10)), model(x))
    assert {*launched} - {"fused"} == allowed - {"batched_product", "pack"}
    monkeypatch.delattr(panels, "_panels")
    torch.testing.assert_close(function(x := torch.randn(5 + dynamic, 3, 10, 10)), model(x))


def test_models_of_one_shape_keep_their_own_weights(compiled):
    models, x = [nn.Linear(16, 24).eval() for _ in range(2)], torch.randn(2, 16)
    functions = [compiled(model, **OURS) for model in models]
    for function, model in [*zip(functions, models, strict=True)] * 2:
        torch.testing.assert_close(function(x), model(x))


def test_operands_that_change_are_not_packed(compiled):
    model = nn.Linear(16, 16).eval()

    def function(x, y):
        model.weight.add_(1)
        return x @ model.weight.T, x @ y

    for _ in range(3):
        x, y = torch.randn(50, 16), torch.randn(16, 16)
        found = compiled(function, **OURS)(x, y)
        torch.testing.assert_close(found, (x @ model.weight.T, x @ y))


def test_other_compiles_still_pack_for_pytorch(compiled):
    counts, x = torch._dynamo.utils.counters["inductor"], torch.randn(1, 4, 6, 6)
    for choice, packs in ("tilery", 0), ("pytorch", 1):
        before = counts["mkldnn_conv_weight_pack_matcher_count"]
        compiled(nn.Conv2d(4, 4, 3).eval(), options={"products": choice})(x)
        assert counts["mkldnn_conv_weight_pack_matcher_count"] == before + packs


def test_a_linear_layer_in_onednn():
    x, weight, bias, packed = torch.randn(3, 8), torch.randn(8, 5), torch.randn(5), PackedWeights()
    expected = x @ weight + bias
    for each in weight, weight * 0:
        torch.testing.assert_close(matrices._onednn_linear(x, each.T, bias, packed), expected)
