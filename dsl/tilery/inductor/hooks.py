"""All that the back end takes from Inductor, whose modules are private.

Inductor's registry of code generators serves the whole process. So ours is picked only while a
`_Mark` is in Inductor's settings, which hold for one compile.
"""

from __future__ import annotations

import copy
import logging
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.choices import InductorChoices
from torch._inductor.codegen import common
from torch._inductor.codegen.triton import FixedTritonConfig, TritonKernel, TritonScheduling
from torch._inductor.codegen.triton_utils import signature_to_meta
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass, CustomSchedulerPass
from torch._inductor.dependencies import MemoryDep
from torch._inductor.exc import InductorError
from torch._inductor.utils import IndentedBuffer, get_fused_kernel_name
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from tilery import language
from tilery.inductor import blocks, checks, fallbacks, layouts, products
from tilery.inductor.kernels import ENTRY, load_kernel
from tilery_compiler.backend.target import DeviceProperties
from tilery_compiler.cache import code_digest, digest
from tilery_compiler.diagnostics import CallError, CompileError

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
    "triton.mix_order_reduction": False,
    "triton.nested_reduction": False,
    "triton.tile_reductions": False,
    "triton.use_block_ptr": False,
}
_PREFERRED = {
    "joint_graph_constant_folding": False,  # It takes NaN times 0 for 0.
    "online_softmax": False,
    "triton.max_tiles": 3,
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
    spare = _copied(graph)
    try:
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
        return _Scheduling(scheduler) if is_ours else others(scheduler)

    entry.scheduling = scheduling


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
    passes = config.post_grad_custom_post_pass or []
    passes = passes if isinstance(passes, list | tuple) else [passes]
    may_keep = keywords.get("is_inference") and not config.force_layout_optimization
    keeps_layouts = may_keep and layouts.channels_last_costs_more(graph.graph)
    settings = {"layout_optimization": False} if keeps_layouts else {}
    while True:
        spare = _copied(graph)
        patch = config.patch(
            {**settings, "post_grad_custom_post_pass": [*passes, _Safeguards(left)]}
        )
        try:
            with patch, V.set_choices_handler(_Choices()):
                return compile_fx_inner(graph, inputs, **keywords)
        except InductorError as error:
            if fallbacks.EVERY_OP in left:
                raise
            graph, left = spare, fallbacks.after(error.inner_exception, left)


@dataclass(frozen=True)
class _Safeguards(CustomGraphPass):
    left: frozenset[str]

    def uuid(self) -> str:
        return digest(*sorted(self.left))

    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in list(graph.nodes):
            checks.refuse_negative_indices(node)
            is_op = isinstance(node.target, torch._ops.OpOverload) and not node.target.is_view
            if is_op and (fallbacks.is_left(node, self.left) or checks.may_divide_by_zero(node)):
                node.meta["should_fallback"] = True


@dataclass(frozen=True)
class _Mark(CustomSchedulerPass):
    """Marks a compile as ours, keys Inductor's caches, and hands products to `products.py`."""

    choice: str
    #: The user's own pass, whose place this takes.
    displaced: Any

    def uuid(self) -> str | None:
        theirs = getattr(self.displaced, "uuid", lambda: None)() if self.displaced else ""
        ours = code_digest(Path(__file__).parent), self.choice, str(_cores())
        return None if theirs is None else digest(*ours, repr(theirs))

    def __call__(self, nodes: list[Any]) -> list[Any]:
        nodes = self.displaced(nodes) if self.displaced else nodes
        for call in (node.node for node in nodes if self.choice != "pytorch"):
            if _is_product(call):
                wrapper, theirs = V.graph.wrapper_code, call.python_kernel_name
                varies = any(x.get_layout().get_free_symbol_uses() for x in call.inputs)
                call.python_kernel_name = name = f"tilery_product_{wrapper.next_kernel_suffix()}"
                site = f"{theirs!r}, {theirs}, {self.choice!r}, varies={varies}"
                if theirs == "extern_kernels.convolution":
                    site += f", layout={_memory_format(call.get_layout())}"
                _define(name, products.product, site)
        return nodes


def _is_product(call: Any) -> bool:
    if getattr(call, "python_kernel_name", None) not in products.KERNELS:
        return False
    # Attention's second result, which only a backward pass needs, is not made.
    users = call.fx_node.users
    is_first = all(user.args[1] == 0 for user in users if user.target is operator.getitem)
    return is_first and all(x.get_device().type == "cpu" for x in call.inputs)


def _memory_format(images: Any) -> torch.memory_format:
    """Of a convolution's result, which has one of two. If both fit, they mean the same."""
    return torch.channels_last if images.stride[1] == 1 else torch.contiguous_format


def _define(name: str, maker: Any, arguments: str) -> None:
    """Writes `name = maker(arguments)` into the module that Inductor is generating."""
    wrapper = V.graph.wrapper_code
    wrapper.header.writeline(f"from {maker.__module__} import {maker.__name__}")
    wrapper.header.writeline(f"{name} = {maker.__name__}({arguments})")


def _cores() -> int:
    return DeviceProperties.of("cpu").cores


class _Choices(InductorChoices):
    @staticmethod
    def reduction_split_factor(
        device: torch.device, reduction_numel_hint: int, numel_hint: int, inner_reduction: bool
    ) -> int:
        sizes = reduction_numel_hint, numel_hint
        if device.type != "cpu":
            return InductorChoices.reduction_split_factor(device, *sizes, inner_reduction)
        return blocks.splits(numel_hint, reduction_numel_hint, inner_reduction, _cores())


class _Kernel(TritonKernel):
    """Its blocks are fixed before its text is written, so that needless masks are left out."""

    fixed_config: FixedTritonConfig

    def codegen_kernel(self, name: str | None = None) -> str:
        self.codegen_body()
        code = IndentedBuffer()
        for helper in self.helper_functions:
            code.splice(helper)
        types = self._parameters()
        scalars = {name: language.str_to_ty(t) for name, t in types.items() if t[0] != "*"}
        declared = (f"{p}: tl.{scalars[p].codegen_name()}" if p in scalars else p for p in types)
        code.writeline(f"def {ENTRY}({', '.join(declared)}):")
        with code.indent():
            for block, size in self.fixed_config.config.items():
                code.writeline(f"{block}: tl.constexpr = {size}")
            for tree in self.active_range_trees():
                if tree.numel.is_Integer:
                    code.writeline(f"{tree.prefix}numel = {tree.numel}")
            code.writelines([f"{old} = {new}" for old, new in self.args.aliases()])
            code.splice(self.body)
        text: str = code.getvalue()
        samples = [_sample(spelling) for spelling in types.values()]
        try:
            load_kernel(text).compile(samples)
        except CompileError as error:
            nodes: Any = self.features.scheduler_nodes()
            origins = (origin for node in nodes for origin in node.node.get_origins())
            raise fallbacks.Refused(error, origins) from error
        return text

    def _parameters(self) -> dict[str, str]:
        """Their types, as Triton spells them."""
        names, _, kinds, _ = self.args.python_argdefs()
        for tree in self._varying_trees():
            names.append(common.ArgName(f"{tree.prefix}numel"))
            kinds.append(common.SizeArg(names[-1].name, tree.numel))
        types = signature_to_meta(kinds, size_dtype=self.index_dtype, argdefs=names)
        # With Triton installed, an integer that equals 1 is called a constant.
        return {name: "i64" if kind == "constexpr" else kind for name, kind in types.items()}

    def _varying_trees(self) -> list[Any]:
        return [tree for tree in self.active_range_trees() if not tree.numel.is_Integer]

    def call_kernel(self, name: str, node: Any = None, deallocate_ws: bool = True) -> None:
        wrapper = V.graph.wrapper_code
        arguments = [*self.args.python_argdefs()[1], *(t.numel for t in self._varying_trees())]
        kept = [tree for tree in reversed(self.range_trees) if tree.grid_dim is not None]
        sides = [(tree.numel, self.max_block(tree.prefix)) for tree in kept]
        grid = "".join(f"{pexpr((size + block - 1) // block)}, " for size, block in sides)
        arguments = [f"({grid})", *wrapper.prepare_triton_kernel_call(arguments)]
        wrapper.generate_kernel_call(name, arguments, triton=False)

    @staticmethod
    def _get_persistent_RBLOCK(rnumel: Any) -> int:
        return int(rnumel)

    def _has_constant_mask(self, tree: Any) -> bool:
        block = self.fixed_config.config.get(f"{tree.prefix.upper()}BLOCK", 1)
        return bool(V.graph.sizevars.statically_known_multiple_of(tree.numel, block))

    def needs_yz_grid_overflow(self, entry: Any) -> bool:
        return False


def _sample(spelling: str) -> object:
    kind = language.str_to_ty(spelling.lstrip("*"))
    return kind if spelling[0] == "*" else 0.0 if kind.is_floating() else 0


class _Scheduling(TritonScheduling):
    kernel_type = _Kernel
    # Without the others, sorts and searches are left to PyTorch, and lists of ops are unrolled.
    backend_features = OrderedSet(
        common.BackendFeature[name]
        for name in ("INPLACE_BUFFERS", "MASKED_SCATTER_WITH_INDEX", "SCAN", "TUPLE_REDUCTION")
    )

    def create_kernel_choices(
        self, kernel_features: Any, kernel_args: list[Any], kernel_kwargs: dict[str, Any]
    ) -> list[Any]:
        (tiling,) = kernel_args
        is_reduction = kernel_features.is_reduction()
        sizes = {name: size for name, size in tiling.items() if is_reduction or name[0] != "r"}
        axes = _axes(list(sizes.values()), kernel_features.scheduler_nodes())
        chosen = (blocks.reduction if is_reduction else blocks.pointwise)(axes, _cores())
        fixed = {f"{name.upper()}BLOCK": block for name, block in zip(sizes, chosen, strict=True)}
        kernel = _Kernel(
            tiling,
            fixed_config=FixedTritonConfig(fixed),
            override_persistent_reduction=is_reduction and sizes["r0_"] == chosen[-1],
            override_cooperative_reduction=False,
            **kernel_kwargs,
        )
        return [kernel]

    def define_kernel(self, src_code: str, node_schedule: Any, kernel: Any) -> str:
        wrapper = V.graph.wrapper_code
        if src_code not in wrapper.src_to_kernel:
            ops = get_fused_kernel_name(node_schedule, "original_aten")
            name = wrapper.src_to_kernel[src_code] = f"tilery_{ops}_{wrapper.next_kernel_suffix()}"
            lines = "".join(f"\n    {line!r}" for line in src_code.splitlines(keepends=True))
            _define(name, load_kernel, lines + "\n")
        return str(wrapper.src_to_kernel[src_code])


def _axes(sizes: Sequence[Any], nodes: Iterable[Any]) -> list[blocks.InductorAxis]:
    """Only accesses that vary along every axis count, so not a reduction's store for each row."""
    hint = V.graph.sizevars.optimization_hint
    ends = list(accumulate(map(hint, sizes), operator.mul))
    streams = [0] * len(sizes)
    for access in (access for node in nodes for access in node.read_writes.reads_and_writes()):
        if isinstance(access, MemoryDep) and hint(access.get_numel()) == ends[-1]:
            strides = V.graph.sizevars.stride_hints(access.index, access.var_names)
            if 1 in strides:
                end = math.prod(map(hint, access.size[: strides.index(1) + 1]))
                streams[sum(end > other for other in ends[:-1])] += 1
    return [
        blocks.InductorAxis(hint(n), n.is_Integer, s) for n, s in zip(sizes, streams, strict=True)
    ]
