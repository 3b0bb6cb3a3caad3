"""Timing and comparing, with the names and arguments of `triton.testing`."""

from __future__ import annotations

import csv
import os
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tilery.arrays.kinds import kind_of
from tilery.arrays.wrappers import opened
from tilery.plan.targets import torch_on_gpu
from tilery.runtime.timing import repeated, wall_seconds
from tilery_compiler.backend.devices import Stream
from tilery_compiler.backend.target import gpus
from tilery_compiler.diagnostics import CallError
from tilery_compiler.ir.types import Array

__all__ = ["Benchmark", "Mark", "assert_close", "do_bench", "do_bench_cudagraph", "perf_report"]

Row: TypeAlias = dict[str, Any]

_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "median": statistics.median,
    "all": list,
}
_MOST_IN_GRAPH, _REPLAYS = 1000, 10


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """The milliseconds that `fn` takes, run for `warmup` ms and then timed for `rep` ms.

    A first call, which may compile, counts towards neither. Once PyTorch uses a GPU, they are those
    that its current stream takes over the work, from a cold cache.
    """
    _require_mode(return_mode)
    run = _without_gradients(fn, grad_to_none)
    run()
    measure = partial(_stream().seconds if _gpu_in_use() else wall_seconds, run)
    if warmup:
        repeated(measure, warmup / 1000)
    return _summary(repeated(measure, rep / 1000), quantiles, return_mode)


def do_bench_cudagraph(
    fn: Callable[[], object],
    rep: float = 20,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """As `do_bench`, but a GPU replays a graph of many calls, with its cache as they leave it."""
    run = _without_gradients(fn, grad_to_none)
    run()
    if not (cuda := _gpu_in_use()):
        return do_bench(run, 0, rep, None, quantiles, return_mode)
    _require_mode(return_mode)
    calls, graph = min(_MOST_IN_GRAPH, 1 + int(rep / do_bench(run, 0, 0))), cuda.CUDAGraph()
    with cuda.graph(graph):
        for _ in range(calls):
            run()
    times = [_stream().seconds(graph.replay) / calls for _ in range(_REPLAYS)]
    return _summary(times, quantiles, return_mode)


def _require_mode(return_mode: str) -> None:
    if return_mode not in _SUMMARIES:
        message = f"`return_mode` cannot be {return_mode!r}"
        raise CallError("bad-option", message, help=f"choose from {', '.join(_SUMMARIES)}")


def _without_gradients(fn: Callable[[], object], given: Iterable[Any] | None) -> Callable[[], None]:
    leaves = list(given or ())

    def run() -> None:
        for leaf in leaves:
            leaf.grad = None
        fn()

    return run


def _gpu_in_use() -> Any:
    """PyTorch's module `cuda`, or None."""
    torch = torch_on_gpu()
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def _stream() -> Stream:
    current = _gpu_in_use().current_stream()
    return gpus().numbered(current.device.index).stream(current.cuda_stream)


def _summary(seconds: list[float], quantiles: Sequence[float] | None, return_mode: str) -> Any:
    times = [1000 * each for each in seconds]
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    found = np.quantile(times, quantiles).tolist()
    return found[0] if len(found) == 1 else found


def assert_close(
    x: Any,
    y: Any,
    atol: float | Callable[[Any], float] | None = None,
    rtol: float | Callable[[Any], float] | None = None,
    err_msg: str = "",
) -> None:
    """Raises AssertionError unless `abs(x - y) <= atol + rtol * abs(y)`. NaN equals NaN.

    `atol` is 0.01 and `rtol` 0 by default. Either may be a function of the dtype of `x`.
    """
    actual, expected = _as_numpy(x), _as_numpy(y)
    dtype = getattr(x, "dtype", actual.dtype)
    atol = 1e-2 if atol is None else atol(dtype) if callable(atol) else atol
    rtol = 0.0 if rtol is None else rtol(dtype) if callable(rtol) else rtol
    np.testing.assert_allclose(_widened(actual), _widened(expected), rtol, atol, err_msg=err_msg)


def _as_numpy(value: Any) -> Array:
    if kind_of(value.__class__) is None:
        return np.asarray(value)
    kind, handle = opened("x", value.cpu() if hasattr(value, "cpu") else value)
    return kind.as_numpy(handle)


def _widened(array: Array) -> Array:
    """So that a difference neither wraps nor rounds. A long double holds any 64-bit integer."""
    return array.astype(np.longdouble if array.dtype.kind in "iu" else np.float64)


@dataclass
class Benchmark:
    """A table to be measured: a row for each of `x_vals`, and a column for each of `line_vals`."""

    x_names: Sequence[str]
    x_vals: Sequence[Any]
    line_arg: str
    line_vals: Sequence[Any]
    line_names: Sequence[str]
    plot_name: str
    args: Mapping[str, Any]
    xlabel: str = ""
    ylabel: str = ""
    x_log: bool = False
    y_log: bool = False
    #: A colour and a line style for each line.
    styles: Sequence[tuple[str, str]] | None = None


class Mark:
    """A function that gives a figure, or a figure with its least and greatest, over benchmarks."""

    def __init__(self, fn: Callable[..., Any], benchmarks: Benchmark | Sequence[Benchmark]) -> None:
        self.fn, self.benchmarks = fn, benchmarks

    def run(
        self,
        show_plots: bool = False,
        print_data: bool = False,
        save_path: str | os.PathLike[str] = "",
        return_df: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Plots need matplotlib, and `return_df` pandas. `kwargs` go to the function."""
        benchmarks, frames = self.benchmarks, []
        for benchmark in [benchmarks] if isinstance(benchmarks, Benchmark) else benchmarks:
            rows, ranges = self._measure(benchmark, kwargs)
            if print_data:
                _print(benchmark.plot_name, rows)
            if save_path:
                _save(Path(save_path, f"{benchmark.plot_name}.csv"), rows)
            if benchmark.plot_name and (show_plots or save_path):
                _plot(benchmark, rows, ranges, save_path, show=show_plots)
            if return_df:
                frames.append(_optional("pandas").DataFrame(rows))
        return None if not return_df else frames[0] if isinstance(benchmarks, Benchmark) else frames

    def _measure(self, benchmark: Benchmark, kwargs: Row) -> tuple[list[Row], list[Row]]:
        rows, ranges, names = [], [], benchmark.x_names
        for x in benchmark.x_vals:
            values = x if isinstance(x, tuple | list) else [x] * len(names)
            if len(values) != len(names):
                message = f"`x_vals` holds {x!r}, but `x_names` has {len(names)} names"
                raise CallError("bad-option", message)
            point = dict(zip(names, values, strict=True))
            row, spread = dict(point), {}
            for line, name in zip(benchmark.line_vals, benchmark.line_names, strict=True):
                result = self.fn(**point, **{benchmark.line_arg: line}, **benchmark.args, **kwargs)
                figures = result if isinstance(result, tuple | list) else [result] * 3
                row[name], *spread[name] = figures
            rows.append(row)
            ranges.append(spread)
        return rows, ranges


def perf_report(
    benchmarks: Benchmark | Sequence[Benchmark],
) -> Callable[[Callable[..., Any]], Mark]:
    """Decorates a function of a benchmark's arguments. `.run()` of the result measures it."""
    return lambda fn: Mark(fn, benchmarks)


def _optional(module: str) -> Any:
    try:
        return __import__(module, fromlist=["_"])
    except ImportError:
        package = module.partition(".")[0]
        raise CallError("missing-package", f"this needs `{package}`: install it") from None


def _print(title: str, rows: list[Row]) -> None:
    cells = [[f"{v:.6g}" if isinstance(v, float) else str(v) for v in row.values()] for row in rows]
    lines = [list(map(str, rows[0])), *cells] if rows else []
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"{title}:", *("  ".join(map(str.rjust, line, widths)) for line in lines), sep="\n")


def _save(path: Path, rows: list[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0] if rows else ()))
        writer.writeheader()
        writer.writerows(rows)


def _plot(
    benchmark: Benchmark,
    rows: list[Row],
    ranges: list[Row],
    folder: str | os.PathLike[str],
    *,
    show: bool,
) -> None:
    pyplot = _optional("matplotlib.pyplot")
    figure, axes = pyplot.subplots()
    xs = [row[benchmark.x_names[0]] for row in rows]
    for place, name in enumerate(benchmark.line_names):
        color, style = benchmark.styles[place] if benchmark.styles else (None, None)
        (line,) = axes.plot(xs, [row[name] for row in rows], label=name, color=color, ls=style)
        low, high = np.array([spread[name] for spread in ranges], float).reshape(-1, 2).T
        axes.fill_between(xs, low, high, alpha=0.15, color=line.get_color())
    axes.set(xlabel=benchmark.xlabel or benchmark.x_names[0], ylabel=benchmark.ylabel)
    for is_log, set_scale in (
        (benchmark.x_log, axes.set_xscale),
        (benchmark.y_log, axes.set_yscale),
    ):
        if is_log:
            set_scale("log")
    axes.legend()
    if folder:
        figure.savefig(Path(folder, f"{benchmark.plot_name}.png"))
    if show:
        pyplot.show()
    pyplot.close(figure)
