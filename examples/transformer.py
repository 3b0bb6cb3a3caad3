"""Trains a small transformer on the bytes of a text, once in declared kernels and once in PyTorch.

    python examples/transformer.py [--text FILE] [--steps 300]

Both start from the same weights and see the same batches. The kernels are in `transformer.tile`,
and their gradients are derived.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from torch.nn import functional

import tilery

BYTES, BATCH, LENGTH, WIDTH, HEADS, HIDDEN, BLOCKS = 256, 16, 64, 64, 4, 128, 2
KERNELS = tilery.load(Path(__file__).with_name("transformer.tile"))
MANUAL = Path(__file__).parents[1] / "docs/reference/language.md"


class Reference:
    """The same layers in PyTorch."""

    @staticmethod
    def embed(ids: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        return tokens[ids] + positions

    @staticmethod
    def layer_norm(x: Tensor, weight: Tensor) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight)

    @staticmethod
    def linear(x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tensor:
        return x @ weight.T if residual is None else x @ weight.T + residual

    @staticmethod
    def attention(qkv: Tensor) -> Tensor:
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)

    @staticmethod
    def swiglu(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(x @ gate.T) * (x @ up.T)

    @staticmethod
    def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def _matrix(rows: int, columns: int) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.randn(rows, columns) * 0.02)


class Block(torch.nn.Module):
    def __init__(self, layers: Any) -> None:
        super().__init__()
        self.layers, self.scales = layers, torch.nn.Parameter(torch.ones(2, WIDTH))
        self.qkv, self.mix = _matrix(3 * WIDTH, WIDTH), _matrix(WIDTH, WIDTH)
        self.gate, self.up = _matrix(HIDDEN, WIDTH), _matrix(HIDDEN, WIDTH)
        self.down = _matrix(WIDTH, HIDDEN)

    def forward(self, x: Tensor) -> Any:
        do = self.layers
        qkv = do.linear(do.layer_norm(x, self.scales[0]), self.qkv).unflatten(-1, (3, HEADS, -1))
        x = do.linear(do.attention(qkv).flatten(2), self.mix, x)
        hidden = do.swiglu(do.layer_norm(x, self.scales[1]), self.gate, self.up)
        return do.linear(hidden, self.down, x)


class Transformer(torch.nn.Module):
    """It gives the loss of predicting each byte from those before it."""

    def __init__(self, layers: Any) -> None:
        super().__init__()
        self.layers, self.scale = layers, torch.nn.Parameter(torch.ones(WIDTH))
        self.tokens, self.positions = _matrix(BYTES, WIDTH), _matrix(LENGTH, WIDTH)
        self.blocks = torch.nn.Sequential(*(Block(layers) for _ in range(BLOCKS)))

    def forward(self, text: Tensor) -> Any:
        do = self.layers
        x = self.blocks(do.embed(text[:, :-1], self.tokens, self.positions))
        return do.cross_entropy(do.linear(do.layer_norm(x, self.scale), self.tokens), text[:, 1:])


def losses(layers: Any, text: bytes, steps: int) -> Iterator[float]:
    torch.manual_seed(0)
    model, batches = Transformer(layers), torch.Generator().manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    windows = torch.tensor(list(text)).unfold(0, LENGTH + 1, 1)
    for _ in range(steps):
        loss = model(windows[torch.randint(len(windows), (BATCH,), generator=batches)])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main(
    text: Annotated[
        Path, typer.Option(exists=True, dir_okay=False, help="What to learn.")
    ] = MANUAL,
    steps: Annotated[int, typer.Option(min=1)] = 300,
) -> None:
    """Prints both loss curves."""
    if len(data := text.read_bytes()) <= LENGTH:
        raise typer.BadParameter(f"the text needs more than {LENGTH} bytes")
    print("step   Tilery  PyTorch")
    curves = zip(losses(KERNELS, data, steps), losses(Reference, data, steps), strict=True)
    apart = 0.0
    for step, (ours, theirs) in enumerate(curves, 1):
        apart = max(apart, abs(ours - theirs))
        if step in (1, steps) or step % 25 == 0:
            print(f"{step:4} {ours:8.4f} {theirs:8.4f}")
    print(f"The losses differ by at most {apart:.1e}.")


if __name__ == "__main__":
    typer.run(main)
