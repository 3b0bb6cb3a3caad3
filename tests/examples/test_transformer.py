import pytest

pytest.importorskip("torch")
from examples import transformer


def test_the_loss_falls_as_it_does_in_pytorch():
    text = transformer.MANUAL.read_bytes()
    ours, theirs = (
        list(transformer.losses(layers, text, 8))
        for layers in (transformer.KERNELS, transformer.Reference)
    )
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert ours[-1] < ours[0] - 0.5
