"""Replaces Inductor's calls of PyTorch's products with those of `products.py`.

Where only an elementwise loop uses a product, that loop becomes the call's epilogue.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import sympy
from torch._inductor import config, ir
from torch._inductor.codegen.common import Kernel
from torch._inductor.scheduler import FusedSchedulerNode, SchedulerNode
from torch._inductor.utils import sympy_index_symbol, sympy_product
from torch._inductor.virtualized import V

from tilery.inductor import products
from tilery.inductor.epilogues import Epilogue, EpilogueWriter, NotFusible


def define(name: str, maker: Callable[..., Any], arguments: str) -> None:
    """Writes `name = maker(arguments)` into the module that Inductor is generating."""
    wrapper = V.graph.wrapper_code
    wrapper.header.writeline(f"from {maker.__module__} import {maker.__name__}")
    wrapper.header.writeline(f"{name} = {maker.__name__}({arguments})")


def take_products(nodes: Sequence[Any], choice: str) -> list[Any]:
    """The schedule, in which a product and its epilogue are one node."""
    schedule: dict[Any, Any] = {node: node for node in nodes}
    # Of several products that one loop uses, the last takes it.
    for node in (node for node in reversed(nodes) if _is_product(node.node)):
        epilogue, loop = Epilogue(), _only_loop_after(node)
        if loop in schedule and schedule[loop] is loop:
            with suppress(NotFusible):
                epilogue = _Tracer(node.node, loop.node).absorb()
                schedule[loop] = FusedProduct(schedule.pop(node), loop)
        _redirect(node.node, choice, epilogue)
    return list(schedule.values())


def _is_product(call: Any) -> bool:
    if getattr(call, "python_kernel_name", None) not in products.KERNELS:
        return False
    # Attention's second result, which only a backward pass needs, is not made.
    users = call.fx_node.users
    is_first = all(user.args[1] == 0 for user in users if user.target is operator.getitem)
    return is_first and all(x.get_device().type == "cpu" for x in call.inputs)


def _only_loop_after(node: Any) -> Any:
    """What must wait for the node, to overwrite its operands, also counts as a user."""
    match [user.node for result in node.get_outputs() for user in result.users]:
        case [SchedulerNode(node=ir.ComputedBuffer(data=data)) as loop]:
            return loop if type(data) is ir.Pointwise else None
    return None


def _redirect(call: Any, choice: str, epilogue: Epilogue) -> None:
    name = call.python_kernel_name
    varies = any(x.get_layout().get_free_symbol_uses() for x in call.inputs)
    place = products.KERNELS[name].weight
    is_constant = place is not None and _is_frozen(call.inputs[place])
    site = f"{name!r}, {choice!r}, {tuple(epilogue)}, {varies=}, {is_constant=}"
    call.python_kernel_name = f"tilery_product_{V.graph.wrapper_code.next_kernel_suffix()}"
    define(call.python_kernel_name, products.product, site)


def _is_frozen(weight: Any) -> bool:
    name = weight.get_name()
    is_fixed = (
        name not in V.graph.mutated_buffers and not weight.get_layout().get_free_symbol_uses()
    )
    return bool(config.freezing and name in V.graph.constants and is_fixed)


class _Tracer:
    """Evaluates a loop's body at the indices of a product's result, whose place it will take."""

    def __init__(self, call: Any, loop: Any) -> None:
        _, _, axes, column, _ = products.KERNELS[call.python_kernel_name]
        layouts = call.layout, loop.layout
        if not all(type(layout) is ir.FixedLayout for layout in layouts):
            raise NotFusible
        first, second = ((x.dtype, x.device, sympy_product(x.size)) for x in layouts)
        if first != second or not axes:
            raise NotFusible
        self._call, self._loop = call, loop
        self._writer: Any = EpilogueWriter(self._load, call.dtype, column)
        self._axes = dict(zip(map(sympy_index_symbol, axes), call.get_size(), strict=True))
        self._strides = dict(zip(self._axes, call.get_stride(), strict=True))
        self._operands: dict[str, Any] = {}

    def absorb(self) -> Epilogue:
        """Also adds the arrays that the epilogue reads to the call's keywords."""
        index = self._loop_index()
        self._require_own_place(self._loop.layout.make_indexer()(index))
        with V.set_ops_handler(self._writer):
            epilogue: Epilogue = self._writer.finish(self._loop.data.inner_fn(index))
        self._call.kwargs = self._call.kwargs | self._operands
        return epilogue

    def _loop_index(self) -> list[Any]:
        """The element that lies where the product's does. The shapes may differ."""
        ours = [[*self._axes][i] for i in _in_memory_order([*self._strides.values()])]
        theirs = _in_memory_order(self._loop.get_stride())
        sizes = [self._loop.get_size()[i] for i in theirs], [self._axes[axis] for axis in ours]
        index: Any = ir.View.dynamic_reshape_indexer(*sizes)(ours)
        return [index[theirs.index(i)] for i in range(len(theirs))]

    def _linear(self, place: Any) -> tuple[dict[Any, Any], Any]:
        """Its stride along each axis that it varies along, and its offset."""
        place = V.graph.sizevars.simplify_with_ranges(sympy.sympify(place), self._axes)
        place = sympy.expand(place.xreplace({a: 0 for a, n in self._axes.items() if n == 1}))
        strides = {axis: step for axis in self._axes if (step := place.coeff(axis)) != 0}
        offset = sympy.expand(place - sum(axis * step for axis, step in strides.items()))
        if any(part.has(*self._axes) for part in (*strides.values(), offset)):
            raise NotFusible
        return strides, offset

    def _require_own_place(self, place: Any) -> None:
        own = sum(axis * step for axis, step in self._strides.items())
        if self._linear(place) != self._linear(own):
            raise NotFusible

    def _load(self, name: str, place: Any) -> str:
        if name == self._call.get_name():
            self._require_own_place(place)
            return str(self._writer.total())
        strides, offset = self._linear(place)
        if not all(V.graph.sizevars.statically_known_gt(step, 0) for step in strides.values()):
            raise NotFusible
        array = V.graph.get_buffer(V.graph.scheduler.mutation_real_name.get(name, name))
        sizes = [self._axes[axis] for axis in strides]
        layout = ir.FixedLayout(
            array.get_device_or_error(), array.dtype, sizes, [*strides.values()], offset
        )
        operand, value = self._writer.operand(array.dtype, [*map(str, strides)])
        self._operands[operand] = ir.ReinterpretView(data=array, layout=layout)
        return str(value)


def _in_memory_order(strides: Sequence[Any]) -> list[int]:
    return sorted(
        range(len(strides)), key=lambda i: -V.graph.sizevars.optimization_hint(strides[i])
    )


class FusedProduct(FusedSchedulerNode):
    """One node, so that the epilogue's operands are made before the call and freed after it."""

    def __init__(self, call: Any, loop: Any) -> None:
        call.group = loop.group
        super().__init__(loop.scheduler, [call, loop])
        self.scheduler.name_to_fused_node.update(dict.fromkeys(self.get_operation_names(), self))

    def write(self) -> None:
        nodes: Any = self.snodes
        (call, loop), wrapper = nodes, V.graph.wrapper_code
        with V.set_kernel_handler(Kernel(increase_kernel_count=False)):
            call.mark_run()
        call.codegen(wrapper)
        wrapper.codegen_inplace_reuse(call.node, loop.node)
        # Inductor drops a reuse that is its last line.
        wrapper.writeline(f"# The call above includes {loop.get_name()}.")
        self.scheduler.free_buffers()
