"""Inductor's generator of Triton's language, with blocks for a CPU and launches through Tilery."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.choices import InductorChoices
from torch._inductor.codegen import common
from torch._inductor.codegen.triton import FixedTritonConfig, TritonKernel, TritonScheduling
from torch._inductor.codegen.triton_utils import signature_to_meta
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.dependencies import MemoryDep
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.utils import IndentedBuffer, get_fused_kernel_name, sympy_product
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from tilery import language
from tilery.inductor import blocks, fallbacks
from tilery.inductor.hooks.calls import FusedProduct, define
from tilery.inductor.kernels import ENTRY, load_kernel
from tilery_compiler.backend.target import DeviceProperties
from tilery_compiler.diagnostics import CompileError


def cores() -> int:
    return DeviceProperties.of("cpu").cores


class Choices(InductorChoices):
    @staticmethod
    def reduction_split_factor(
        device: torch.device, reduction_numel_hint: int, numel_hint: int, inner_reduction: bool
    ) -> int:
        sizes = reduction_numel_hint, numel_hint
        if device.type != "cpu":
            return InductorChoices.reduction_split_factor(device, *sizes, inner_reduction)
        return blocks.splits(numel_hint, reduction_numel_hint, inner_reduction, cores())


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

    def codegen_iteration_ranges_entry(self, entry: Any) -> None:
        is_kept = self.features.is_reduction() and not entry.root.is_reduction
        if is_kept and not entry.expr.is_Symbol and (index := self._within_run(entry)):
            self.body.writeline(f"{entry.name} = {index}")
        else:
            super().codegen_iteration_ranges_entry(entry)

    def _within_run(self, entry: Any) -> str | None:
        """One of several axes that were made one, if it stands still or counts up in a block."""
        root, is_multiple = entry.root, V.graph.sizevars.statically_known_multiple_of
        index = self.kexpr(self.rename_indexing(entry.expr))
        first, block = index.replace(root.name, f"{root.prefix}offset"), self.max_block(root.prefix)
        if is_multiple(entry.divisor, block) and not self._scatters():
            return self.iteration_ranges_scalar_code(root, first)
        if entry.divisor == 1 and is_multiple(entry.length, block):
            return f"{first} + {self.iteration_ranges_ranges_code(root)}"
        return None

    def _scatters(self) -> bool:
        """Then each element needs a lane, even if all of a block's go to one place."""
        nodes: Any = self.features.scheduler_nodes()
        return any(isinstance(node.node.data, ir.Scatter) for node in nodes)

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


class Scheduling(TritonScheduling):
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
        if is_reduction:
            axes[0] = replace(axes[0], run=_last_kept_size(kernel_features.reduction_nodes()[0]))
        chosen = (blocks.reduction if is_reduction else blocks.pointwise)(axes, cores())
        fixed = {f"{name.upper()}BLOCK": block for name, block in zip(sizes, chosen, strict=True)}
        kernel = _Kernel(
            tiling,
            fixed_config=FixedTritonConfig(fixed),
            override_persistent_reduction=is_reduction and sizes["r0_"] == chosen[-1],
            override_cooperative_reduction=False,
            **kernel_kwargs,
        )
        return [kernel]

    @classmethod
    def get_nd_tilings(cls, node_schedule: Any, pointwise_numel: Any, reduction_numel: Any) -> Any:
        """Those with most axes come first. Inductor's own search takes half of its time."""
        shapes = []
        for node in (node for node in node_schedule if isinstance(node, SchedulerNode)):
            accesses = (a for a in node.read_writes.reads_and_writes() if isinstance(a, MemoryDep))
            whole = (a for a in accesses if sympy_product(a.size) == pointwise_numel)
            shapes += [node.get_ranges()[0], *map(_unflattened, whole)]
        shapes = [(sympy_product(s[:-2]), *s[-2:]) if s[:-2] else s for s in shapes if s]
        distinct = sorted(dict.fromkeys(map(tuple, shapes)), key=len, reverse=True)
        return [cls.create_tiling(shape, [reduction_numel]) for shape in distinct]

    def codegen_node(self, node: Any) -> None:
        if isinstance(node, FusedProduct):
            node.write()
        else:
            super().codegen_node(node)

    def define_kernel(self, src_code: str, node_schedule: Any, kernel: Any) -> str:
        wrapper = V.graph.wrapper_code
        if src_code not in wrapper.src_to_kernel:
            ops = get_fused_kernel_name(node_schedule, "original_aten")
            name = wrapper.src_to_kernel[src_code] = f"tilery_{ops}_{wrapper.next_kernel_suffix()}"
            lines = "".join(f"\n    {line!r}" for line in src_code.splitlines(keepends=True))
            define(name, load_kernel, lines + "\n")
        return str(wrapper.src_to_kernel[src_code])


def _unflattened(access: Any) -> list[Any]:
    """The axes over which its index needs no `//` and no `%`, as far as there are such."""
    sizes, shape = V.graph.sizevars, []
    for variable, size in access.ranges.items():
        digits = [x for x in access.index.atoms(FloorDiv, ModularIndexing) if x.args[0] == variable]
        cuts = {sympy_product(x.args[1:end]) for x in digits for end in (2, 3)}
        for cut in sorted(cuts - {1, size}, key=lambda n: (-sizes.optimization_hint(n), str(n))):
            if sizes.statically_known_multiple_of(size, cut):
                shape.append(FloorDiv(size, cut))
                size = cut
        shape.append(size)
    return [side for side in shape if side != 1]


def _last_kept_size(reduction: Any) -> int | None:
    kept, _ = reduction.get_ranges()
    return int(kept[-1]) if len(kept) > 1 and kept[-1].is_Integer else None


def _axes(sizes: Sequence[Any], nodes: Iterable[Any]) -> list[blocks.InductorAxis]:
    """Only accesses that vary along every axis count, so not a reduction's store for each row."""
    hint = V.graph.sizevars.optimization_hint
    ends = list(accumulate(map(hint, sizes), operator.mul))
    streams = [0] * len(sizes)
    for access in (access for node in nodes for access in node.read_writes.reads_and_writes()):
        if not isinstance(access, MemoryDep):
            continue
        # A lookup varies along the axes of its index too, which are not listed.
        if access.is_indirect() or hint(access.get_numel()) == ends[-1]:
            strides = V.graph.sizevars.stride_hints(access.index, access.var_names)
            if 1 in strides:
                end = math.prod(map(hint, access.size[: strides.index(1) + 1]))
                streams[sum(end > other for other in ends[:-1])] += 1
    return [
        blocks.InductorAxis(hint(n), n.is_Integer, s) for n, s in zip(sizes, streams, strict=True)
    ]
