"""GPT-2 from examples/ beside transformers on eager PyTorch: `python -m benchmarks.gpt2`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

import torch
import typer
from examples.gpt2 import DEFAULT_MODEL, GPT2, Cache
from rich import box
from rich.console import Console
from rich.table import Table
from transformers import DynamicCache, GPT2LMHeadModel

from benchmarks.timing import Call, keep_freed_memory, median_seconds
from tilery import ops
from tilery_compiler.llvm import jit
from tilery_compiler.targets.cpu.runtime.pool import thread_count

PROMPT, DECODED, TRAINED = 512, 16, 128


def prefill(ours: GPT2, theirs: Any, ids: torch.Tensor, last_only: bool) -> tuple[Call, Call]:
    return (
        lambda: ours(ids, Cache(ours, 1, PROMPT), last_only),
        lambda: theirs(ids, use_cache=True, logits_to_keep=int(last_only)).logits,
    )


def decoding(ours: GPT2, theirs: Any, ids: torch.Tensor) -> tuple[Call, Call]:
    """Both are plain loops, without the bookkeeping of transformers' `generate`."""
    cache, past = Cache(ours, 1, PROMPT + DECODED), DynamicCache()
    theirs(ids[:, :-1], past, logits_to_keep=1)
    ours(ids[:, :-1], cache, last_only=True)

    def with_tilery() -> torch.Tensor:
        cache.length, tokens = PROMPT - 1, [ids[:, -1:]]
        for _ in range(DECODED):
            tokens.append(ops.argmax(ours(tokens[-1], cache)))
        return torch.cat(tokens, 1)

    def with_transformers() -> torch.Tensor:
        tokens = [ids[:, -1:]]
        for _ in range(DECODED):
            tokens.append(theirs(tokens[-1], past).logits.argmax(-1))
        past.crop(-DECODED)
        return torch.cat(tokens, 1)

    return with_tilery, with_transformers


def training(ours: GPT2, theirs: Any, ids: torch.Tensor) -> tuple[Call, Call]:
    def step(model: torch.nn.Module, loss: Any) -> Any:
        model.zero_grad()
        with torch.enable_grad():
            value = loss()
            value.backward()
        return value.detach()

    return (
        lambda: step(ours, lambda: ours.loss(ids)),
        lambda: step(theirs, lambda: theirs(ids, labels=ids, use_cache=False).loss),
    )


def workloads(ours: GPT2, theirs: Any) -> Iterator[tuple[str, int, tuple[Call, Call]]]:
    """Each with the number that its time is divided by."""
    seeded = torch.Generator().manual_seed(0)
    ids = torch.randint(theirs.config.vocab_size, (1, PROMPT), generator=seeded)
    yield f"Prefill of {PROMPT} tokens, last logits", 1, prefill(ours, theirs, ids, True)
    yield f"Prefill of {PROMPT} tokens, all logits", 1, prefill(ours, theirs, ids, False)
    yield "Decoding after them, a token", DECODED, decoding(ours, theirs, ids)
    yield f"Loss and gradients of {TRAINED} tokens", 1, training(ours, theirs, ids[:, :TRAINED])


@torch.no_grad()
def main(
    model: Annotated[str, typer.Option(help="A Hugging Face name, or a folder.")] = DEFAULT_MODEL,
    rounds: Annotated[int, typer.Option(help="Turns that each contender gets.", min=1)] = 4,
) -> None:
    keep_freed_memory()
    torch.set_num_threads(thread_count())
    theirs = GPT2LMHeadModel.from_pretrained(model, dtype=torch.float32).eval()
    # As loaded, the weights may lie misaligned in the mapped file, which slows PyTorch down.
    for parameter in theirs.parameters():
        parameter.data = parameter.data.clone()
    table = Table("Work", "Tilery", "transformers", "Speed-up", "Largest difference")
    for name, count, (first, second) in workloads(GPT2(theirs), theirs):
        difference = (torch.as_tensor(first()) - torch.as_tensor(second())).abs().max()
        times = list(median_seconds({"Tilery": first, "transformers": second}, rounds).values())
        shown = (f"{1000 * seconds / count:.1f} ms" for seconds in times)
        table.add_row(name, *shown, f"{times[1] / times[0]:.2f}x", f"{difference:.1g}")
    table.box, console = box.MARKDOWN, Console(width=200)
    console.print(f"{model}, float32, {jit.host().cpu}, {thread_count()} threads")
    console.print(table)


if __name__ == "__main__":
    typer.run(main)
