"""The back end of `torch.compile(model, backend="tilery")`, which PyTorch finds by entry point.

Inductor fuses the graph and writes its loops in Triton's language, and Tilery compiles that text.
`hooks/` alone uses Inductor's private names. The code that Inductor writes, and keeps in its
cache, calls `kernels.py` and `products.py`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tilery_compiler.diagnostics import CallError

#: The hooks change between releases, and a change may well give wrong results.
TESTED_RELEASES = ("2.13",)
_PRODUCTS = ("fastest", "tilery", "pytorch")


def compile_graph(
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """`options` are Inductor's, and `products`. The modes all concern GPUs or C++ templates."""
    if ".".join(torch.__version__.split(".")[:2]) not in TESTED_RELEASES:
        message = f"the back end `tilery` has not been tested with PyTorch {torch.__version__}"
        hint = f'install PyTorch {" or ".join(TESTED_RELEASES)}, or use `backend="inductor"`'
        raise CallError("untested-pytorch", message, help=hint)
    settings = dict(options or {})
    products = settings.pop("products", _PRODUCTS[0])
    if products not in _PRODUCTS:
        message = f"the option `products` cannot be {products!r}"
        raise CallError("bad-option", message, help=f"it is one of {', '.join(_PRODUCTS)}")
    if products == "fastest" and torch.are_deterministic_algorithms_enabled():
        products = "pytorch"

    from tilery.inductor.hooks import compiling

    return compiling.compile_graph(graph, inputs, settings, products)
