"""What needs a real GPU, since the stand-in cannot serve PyTorch itself."""

import pytest
import torch

from tilery import ops

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")


def test_a_call_follows_the_current_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(1 << 20, device="cuda")
        ops.add(x, x)
        torch.cuda._sleep(10**8)
        x += 1
        total = ops.add(x, x).sum().item()
    assert total == 2 << 20


def test_a_call_can_be_captured_in_a_graph():
    x, graph = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    ops.add(x, x)
    with torch.cuda.graph(graph):
        y = ops.add(x, x)
    x += 1
    graph.replay()
    assert y.tolist() == [4] * 1000


def test_views_on_every_device():
    for device in range(torch.cuda.device_count()):
        x = torch.randn(5, 6, 7, device=device, dtype=torch.bfloat16).permute(2, 0, 1)
        assert torch.equal(ops.add(x, x), x + x)
