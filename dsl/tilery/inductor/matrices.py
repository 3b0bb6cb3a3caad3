"""`mm`, `addmm` and `bmm`, in Tilery's kernels and in PyTorch's. `products.py` calls them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilery import cdiv
from tilery.inductor import panels, templates
from tilery.inductor.constants import PackedWeights, suits_onednn
from tilery.inductor.contests import require, require_floats
from tilery.inductor.epilogues import Epilogue
from tilery.inductor.tensors import allocator, viewer

#: Fewer rows do not repay packing weights in each call. Fewer columns fill no vector.
_LEAST_ROWS, _LEAST_COLUMNS = 48, 8
#: Fewer rows are sums along the weights' own. A task takes a chunk of the weights' rows.
_LEAST_TURNED_ROWS, _TURNED_CHUNK = 3, 48


def with_axes(x: Tensor, count: int) -> Tensor:
    return x[(None,) * (count - x.ndim)]


def mm(
    *matrices: Tensor,
    packed: PackedWeights | None,
    epilogue: Epilogue,
    alpha: float = 1,
    beta: float = 1,
    **_: Tensor,
) -> Callable[..., None]:
    """Also `addmm`, whose first matrix is an addend."""
    *addends, a, b = matrices
    require_floats(a)
    require(alpha == beta == 1, "an `alpha` and a `beta` of 1")
    as_matrix = viewer(partial(with_axes, count=2), addends[0]) if addends else None
    launch, names = _launch(a, b, packed, epilogue), epilogue.operands

    def call(*matrices: Tensor, out: Tensor, **keywords: Any) -> None:
        addend = as_matrix(matrices[0]) if as_matrix else None
        launch(matrices[-1], matrices[-2], addend, *[keywords[name] for name in names], out)

    return call


def _launch(
    a: Tensor, b: Tensor, packed: PackedWeights | None, epilogue: Epilogue
) -> Callable[..., Any]:
    """It takes `b`, `a`, the addend, the epilogue's operands and the result."""
    (rows, depth), columns = a.shape, b.shape[1]
    if columns >= _LEAST_COLUMNS and 0 < depth <= panels.MOST_DEPTH:
        is_linear = packed is None and b.dtype is torch.float32 and b.stride(0) == 1
        if is_linear and _LEAST_TURNED_ROWS <= rows <= depth * columns / (depth + columns) / 2:
            return _turned(a, b, epilogue)
        if rows >= (_LEAST_ROWS if packed is None else 1):
            return _by_panels(a, b, packed, epilogue)
    kernel, names = templates.kernel(templates.PRODUCT, epilogue), (*epilogue.operands, "y")
    return lambda b, a, addend, *rest: kernel(a, b, addend, **dict(zip(names, rest, strict=True)))


def _by_panels(
    a: Tensor, b: Tensor, packed: PackedWeights | None, epilogue: Epilogue
) -> Callable[..., Any]:
    (rows, depth), columns = a.shape, b.shape[1]
    is_in_place = a.dtype is torch.float32 and a.stride(1) == 1
    most = panels.MOST_CHUNK if is_in_place else panels.most_copied(depth)
    tasks = panels.shared_out(rows, 1, columns, depth, most, packed is not None)
    strips = [] if is_in_place else [allocator((tasks.programs * tasks.chunk, depth))]
    kernel = templates.kernel(templates.PANEL_PRODUCT, epilogue)
    return panels.PanelLaunch(kernel, tasks, b, packed, strips)


def _turned(a: Tensor, b: Tensor, epilogue: Epilogue) -> Callable[..., Any]:
    (rows, depth), columns = a.shape, b.shape[1]
    programs, _, _, width = panels.shared_out(columns, 1, rows, depth, _TURNED_CHUNK, True)
    count, weight = cdiv(rows, width), viewer(torch.t, b)
    room = allocator((count, depth, width))
    totals = allocator((programs, _TURNED_CHUNK + panels.RUN, width))
    pack = templates.kernel(templates.PACK, Epilogue())[count,]
    kernel = templates.kernel(templates.TURNED_PRODUCT, epilogue)[programs,]

    def launch(b: Tensor, a: Tensor, *rest: Any) -> None:
        pack(a, own := room())
        kernel(weight(b), own, *rest, totals(), _TURNED_CHUNK, panels.HEIGHTS[0])

    return launch


def pytorch_mm(
    *operands: Tensor, out: Tensor, packed: PackedWeights | None, **scales: float
) -> Any:
    """Also `addmm`. Packing gains MKL little, but oneDNN multiplies narrow floats much faster."""
    *addend, a, b = operands
    is_linear = all(x.shape == b.shape[1:] for x in addend) and {*scales.values()} <= {1}
    if packed is not None and is_linear and a.itemsize < 4 and a.numel() and suits_onednn(a.dtype):
        return out.copy_(_onednn_linear(a, b.T, addend[0] if addend else None, packed))
    multiply: Any = torch.addmm if addend else torch.mm
    return multiply(*operands, out=out, **scales)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, packed: PackedWeights) -> Any:
    onednn = torch.ops.mkldnn
    columns = packed.get("oneDNN", lambda: onednn._reorder_linear_weight(weight, len(x)))
    return onednn._linear_pointwise(x, columns, bias, "none", [], "")


def bmm(a: Tensor, b: Tensor, *, epilogue: Epilogue, **_: Tensor) -> Callable[..., Any]:
    require_floats(a)
    kernel = templates.kernel(templates.BATCHED_PRODUCT, epilogue)
    return lambda a, b, out, **operands: kernel(a, b, y=out, **operands)
