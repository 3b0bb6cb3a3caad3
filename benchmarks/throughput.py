"""Each workload beside every peer that can do it."""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from rich.table import Table

from benchmarks import halide_pipelines, numba_kernels, triton_style
from benchmarks.timing import Call, median_seconds
from benchmarks.workloads import Workload

OURS = (".tile", "Triton style")
#: The largest error, as a share of the largest expected value.
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Result:
    workload: Workload
    seconds: dict[str, float]
    bytes_moved: int

    @property
    def fastest_peer(self) -> str:
        return min(
            (name for name in self.seconds if name not in OURS), key=self.seconds.__getitem__
        )

    def speedup(self, ours: str) -> float:
        return self.seconds[self.fastest_peer] / self.seconds[ours]


def measure(workload: Workload, rounds: int, *, all_peers: bool) -> Result:
    inputs = workload.inputs()
    expected = workload.pytorch(*(x.double() if x.is_floating_point() else x for x in inputs))
    contenders = _contenders(workload, inputs, all_peers)
    for name, call in contenders.items():
        error = (torch.as_tensor(call()).double() - expected).abs().max() / expected.abs().max()
        if not error <= _TOLERANCES[workload.dtype]:
            raise SystemExit(f"{workload.title}: {name} is wrong by {error:.2g}")
    moved = sum(x.nbytes for x in inputs) + expected.numel() * workload.dtype.itemsize
    return Result(workload, median_seconds(contenders, rounds), moved)


def _contenders(workload: Workload, inputs: list[torch.Tensor], all_peers: bool) -> dict[str, Call]:
    name = workload.name
    functions: dict[str, Callable[..., Any]] = {
        ".tile": workload.tile,
        "Triton style": getattr(triton_style, name),
        "PyTorch": workload.pytorch,
    }
    if all_peers:
        torch.compiler.reset()
        warnings.filterwarnings("ignore", module="torch")
        functions["torch.compile"] = torch.compile(workload.pytorch, dynamic=False)
    calls: dict[str, Call] = {peer: partial(f, *inputs) for peer, f in functions.items()}
    if workload.dtype is not torch.float32:
        # Where a processor lacks 16-bit products, a user does better to widen the operands.
        for peer, f in (("PyTorch", workload.pytorch), ("NumPy", workload.numpy)):
            if workload.flops and f:
                calls[f"{peer} in f32"] = partial(_in_f32, f, inputs, as_numpy=peer == "NumPy")
        return calls
    arrays = [x.numpy() for x in inputs]
    if workload.numpy:
        calls["NumPy"] = partial(workload.numpy, *arrays)
    if all_peers and hasattr(numba_kernels, name):
        calls["Numba"] = partial(getattr(numba_kernels, name), *arrays)
    if all_peers and hasattr(halide_pipelines, name):
        calls["Halide"] = halide_pipelines.compiled(getattr(halide_pipelines, name), arrays)
    return calls


def _in_f32(f: Callable[..., Any], inputs: list[torch.Tensor], *, as_numpy: bool) -> torch.Tensor:
    wide = (x.float().numpy() if as_numpy else x.float() for x in inputs)
    return torch.as_tensor(f(*wide)).to(inputs[0].dtype)


def table(results: Sequence[Result], flops: float, bandwidth: float, style: Table) -> Table:
    """Fills `style`, an empty table. The peaks are for one second."""
    for heading in ("Workload", ".tile ms", "of peak", "vs PyTorch", "Fastest peer", "ms", *OURS):
        style.add_column(heading, justify="left" if heading[0] in "WF" else "right")
    for result in results:
        seconds, peer = result.seconds[".tile"], result.fastest_peer
        work = result.workload.flops
        least = work / flops if work else result.bytes_moved / bandwidth
        style.add_row(
            result.workload.title,
            f"{seconds * 1e3:.2f}",
            f"{least / seconds:.0%} {'FMA' if work else 'copy'}",
            f"{result.seconds['PyTorch'] / seconds:.2f}x",
            peer,
            f"{result.seconds[peer] * 1e3:.2f}",
            *(f"{result.speedup(ours):.2f}x" for ours in OURS),
        )
    means = (statistics.geometric_mean(r.speedup(ours) for r in results) for ours in OURS)
    style.add_row("geometric mean", *[""] * 5, *(f"{mean:.2f}x" for mean in means))
    return style


def plot(results: Sequence[Result], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 1 + 0.35 * len(results)), layout="constrained")
    axes = figure.subplots()
    for shift, ours in zip((-0.2, 0.2), OURS, strict=True):
        places = [place + shift for place in range(len(results))]
        axes.barh(places, [result.speedup(ours) for result in results], 0.4, label=ours)
    labels = [f"{result.workload.title} ({result.fastest_peer})" for result in results]
    axes.set_yticks(range(len(results)), labels)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("speed as a multiple of the fastest peer's")
    axes.legend()
    figure.savefig(path)
