"""Runs Inductor on a graph, with our settings, passes and code generator.

Inductor's registry of code generators serves the whole process. So ours is picked only while a
`_Mark` is in Inductor's settings, which hold for one compile.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.codegen import common
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import (
    CustomGraphPass,
    CustomSchedulerPass,
    get_custom_graph_passes,
)
from torch._inductor.exc import InductorError
from torch._inductor.virtualized import V

from tilery.inductor import checks, fallbacks, layouts, rewrites
from tilery.inductor.garbage import without_collections
from tilery.inductor.hooks import calls, convolutions, freezing, loops
from tilery_compiler.cache import code_digest, digest
from tilery_compiler.diagnostics import CallError

_log = logging.getLogger("tilery")

#: Settings that the back end relies on. The others of these kinds need Triton or a C++ compiler.
_REQUIRED = {
    "cpu_backend": "triton",
    "benchmark_fusion": False,
    "combo_kernels": False,
    "cpp_wrapper": False,
    "fx_wrapper": False,
    "max_autotune": False,
    "max_autotune_gemm": False,
    "triton.cooperative_reductions": False,
    "triton.max_tiles": 3,
    "triton.mix_order_reduction": False,
    "triton.nested_reduction": False,
    "triton.tile_reductions": False,
    "triton.use_block_ptr": False,
}
_PREFERRED = {
    "conv_1x1_as_mm": True,
    "joint_graph_constant_folding": False,  # It takes NaN times 0 for 0.
    "online_softmax": False,
    "triton.prefer_nd_tiling": True,
    "triton.tiling_prevents_reduction_fusion": False,
    "triton.coalesce_tiling_analysis": False,
}


def compile_graph(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], settings: Mapping[str, Any], choice: str
) -> Any:
    for name, value in _REQUIRED.items():
        if settings.get(name, value) != value:
            raise CallError("bad-option", f"the back end `tilery` needs `{name}` to be {value!r}")
    _register()
    mark = _Mark(choice, config._post_fusion_custom_pass)
    patches = {**_PREFERRED, **settings, **_REQUIRED, "_post_fusion_custom_pass": mark}
    theirs = patches.get("joint_custom_post_pass", config.joint_custom_post_pass)
    patches["joint_custom_post_pass"] = [*get_custom_graph_passes(theirs), _EarlyPass()]
    spare = _copied(graph)
    try:
        with without_collections():
            compiled: Any = compile_fx(graph, inputs, _compile_part, patches)
    except InductorError as error:
        _log.warning("a graph runs in eager PyTorch: %s", error)
        return spare.forward
    return compiled


@cache
def _register() -> None:
    common.init_backend_registration()
    entry = common.device_codegens["cpu"]
    others = entry.scheduling

    def scheduling(scheduler: Any) -> Any:
        is_ours = isinstance(config._post_fusion_custom_pass, _Mark)
        return loops.Scheduling(scheduler) if is_ours else others(scheduler)

    entry.scheduling = scheduling
    convolutions.register()


def _takes_products() -> bool:
    mark = config._post_fusion_custom_pass
    return isinstance(mark, _Mark) and mark.choice != "pytorch"


def _copied(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """A spare, since Inductor changes the graph that it is given. It shares the tensors."""
    copied = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    copied.meta.update(module.meta)
    for name, child in list(copied.named_children()):
        if isinstance(child, torch.fx.GraphModule):
            setattr(copied, name, _copied(child))
    return copied


def _compile_part(graph: torch.fx.GraphModule, inputs: Sequence[Any], **keywords: Any) -> Any:
    """A forward or a backward graph. Each attempt that fails leaves more ops to PyTorch."""
    left: frozenset[str] = frozenset()
    passes = get_custom_graph_passes(config.post_grad_custom_post_pass)
    may_keep = keywords.get("is_inference") and not config.force_layout_optimization
    takes = _takes_products() and config.layout_optimization
    is_taken = convolutions.suits if takes else lambda node: False
    keeps_layouts = may_keep and layouts.channels_last_costs_more(graph.graph, is_taken)
    settings = {"layout_optimization": False, "conv_1x1_as_mm": False} if keeps_layouts else {}
    convolves = takes and not keeps_layouts and keywords.get("layout_opt") is not False
    if convolves and any(map(convolutions.suits, graph.graph.nodes)):
        settings["force_layout_optimization"] = True
    while True:
        spare = _copied(graph)
        late = _LatePass(left, convolves)
        patch = config.patch({**settings, "post_grad_custom_post_pass": [*passes, late]})
        try:
            with patch, without_collections(), V.set_choices_handler(loops.Choices()):
                return compile_fx_inner(graph, inputs, **keywords)
        except InductorError as error:
            if fallbacks.EVERY_OP in left:
                raise
            graph, left = spare, fallbacks.after(error.inner_exception, left)


class _EarlyPass(CustomGraphPass):
    """Comes before freezing, which hands convolutions to oneDNN."""

    def uuid(self) -> str:
        return "tilery"

    def __call__(self, graph: torch.fx.Graph) -> None:
        rewrites.fold_padding(graph)
        if config.freezing:
            freezing.register(_takes_products)


@dataclass(frozen=True)
class _LatePass(CustomGraphPass):
    left: frozenset[str]
    takes_convolutions: bool

    def uuid(self) -> str:
        return digest(*sorted(self.left), str(self.takes_convolutions))

    def __call__(self, graph: torch.fx.Graph) -> None:
        rewrites.multiply_patches(graph)
        rewrites.split_group_moments(graph)
        rewrites.sum_equal_bags(graph)
        for node in list(graph.nodes):
            checks.refuse_negative_indices(node)
            is_op = isinstance(node.target, torch._ops.OpOverload) and not node.target.is_view
            is_unsafe = checks.may_divide_by_zero(node) or checks.takes_empty_moments(node)
            if is_op and (is_unsafe or fallbacks.is_left(node, self.left)):
                node.meta["should_fallback"] = True
        if self.takes_convolutions and config.force_layout_optimization:
            convolutions.take(graph)


@dataclass(frozen=True)
class _Mark(CustomSchedulerPass):
    """Marks a compile as ours, keys Inductor's caches, and hands products to `products.py`."""

    choice: str
    #: The user's own pass, whose place this takes.
    displaced: Any

    def uuid(self) -> str | None:
        theirs = getattr(self.displaced, "uuid", lambda: None)() if self.displaced else ""
        ours = code_digest(Path(__file__).parents[1]), self.choice, str(loops.cores())
        return None if theirs is None else digest(*ours, repr(theirs))

    def __call__(self, nodes: list[Any]) -> list[Any]:
        nodes = self.displaced(nodes) if self.displaced else nodes
        return nodes if self.choice == "pytorch" else calls.take_products(nodes, self.choice)
