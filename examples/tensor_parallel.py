"""A transformer's MLP, split over several processes by torch.distributed.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py [--compiler inductor]

Each process holds some of the hidden features, and between layers some of the tokens. Tilery's
kernels do the arithmetic, and know nothing of the other processes.
"""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

import torch
import torch.distributed as dist
import typer
from torch import Tensor
from torch.distributed import _functional_collectives as collectives

from tilery import ops

TOKENS, WIDTH, HIDDEN = 48, 64, 240


class Weights(NamedTuple):
    gate: Tensor
    up: Tensor
    down: Tensor

    def share(self, rank: int, size: int) -> Weights:
        gate, up, down = self.gate.chunk(size), self.up.chunk(size), self.down.chunk(size, dim=1)
        return Weights(gate[rank], up[rank], down[rank])


def mlp(x: Tensor, weights: Weights) -> Any:
    """Given a share of the weights, one term of the sum that is the result."""
    hidden = ops.swiglu(ops.linear(x, weights.gate), ops.linear(x, weights.up))
    return ops.linear(hidden, weights.down)


def in_one_process(x: Tensor, first: Weights, second: Weights) -> Any:
    x = ops.add(x, mlp(ops.rms_norm(x), first))
    return mlp(ops.rms_norm(x), second)


def in_parallel(x: Tensor, first: Weights, second: Weights) -> Any:
    """From this process's tokens and shares of the weights to the whole result."""
    group: Any = dist.group.WORLD
    terms = mlp(collectives.all_gather_single(ops.rms_norm(x), 0, group), first)
    x = ops.add(x, collectives.reduce_scatter_single(terms, "sum", 0, group))
    terms = mlp(collectives.all_gather_single(ops.rms_norm(x), 0, group), second)
    return collectives.all_reduce(terms, "sum", group)


def main(
    compiler: Annotated[str, typer.Option(help="A back end of torch.compile.")] = "inductor",
) -> None:
    dist.init_process_group("gloo")
    try:
        compare(compiler, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()


def compare(compiler: str, rank: int, size: int) -> None:
    if TOKENS % size or HIDDEN % size:
        raise typer.BadParameter(f"{size} processes cannot share {TOKENS} and {HIDDEN} evenly")
    torch.manual_seed(0)
    x, shapes = torch.randn(TOKENS, WIDTH), [(HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)]
    layers = [Weights(*(torch.randn(s) * s[1] ** -0.5 for s in shapes)) for _ in range(2)]
    shares = x.chunk(size)[rank], layers[0].share(rank, size), layers[1].share(rank, size)
    compiled = torch.compile(in_parallel, fullgraph=True, backend=compiler)
    results = {"eager": in_parallel(*shares), compiler: compiled(*shares)}
    expected = in_one_process(x, *layers)
    for name, result in results.items():
        torch.testing.assert_close(result, expected)
        error = float((result - expected).abs().max())
        print(f"rank {rank}, {name}: matches one process within {error:.1g}\n", end="", flush=True)


if __name__ == "__main__":
    typer.run(main)
