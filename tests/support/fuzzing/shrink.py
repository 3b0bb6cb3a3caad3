"""Makes a failing case small, by removing ops and by putting simpler values in their place.

It leaves alone what the generator pinned, so every case that it tries is valid and exact.
"""

from dataclasses import replace

from support.fuzzing.expressions import FREE
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder, constant
from tilery_compiler.ir.core import Effect
from tilery_compiler.ir.rewrite import clone, rewrite, use_counts
from tilery_compiler.passes.dead import remove_dead


def shrink(case, fails):
    """The smallest case found of which `fails` is still true."""
    alone = replace(case, grid=(1, 1, 1))
    case = alone if case.grid != alone.grid and fails(alone) else case
    size = None
    while size != (size := _size(case.function)):
        # Effects go first, since each takes with it all that only it needs.
        for changes in (
            [_removed],
            [_operand(0), _operand(1), _operand(2), _number(0), _number(1)],
        ):
            case = _sweep(case, changes, fails)
    return _without_unused_parameters(case, fails)


def _sweep(case, changes, fails):
    """From the last op to the first, counting from the end because earlier ops die with it."""
    passed = 0
    while passed < (count := len(list(case.function.body.walk()))):
        tries = (_changed(case, count - 1 - passed, change) for change in changes)
        smaller = next((each for each in tries if each and fails(each)), None)
        case, passed = smaller or case, passed + (smaller is None)
    return case


def _changed(case, place, change):
    function = clone(case.function)
    target, b = list(function.body.walk())[place], Builder(function.body, FREE)
    if target.span is not FREE:
        return None
    rewrite(function, b, lambda op: change(op, b) if op is target else None)
    remove_dead(function)
    return replace(case, function=function) if _size(function) < _size(case.function) else None


def _size(function):
    return sum(op.kind not in (ops.CONST, ops.BROADCAST) for op in function.body.walk())


def _removed(op, b):
    return _number(0)(op, b) if op.effect > Effect.READ or op.regions else None


def _number(number):
    def change(op, b):
        if any(value.element.kind == "pointer" or constant(value) for value in op.results):
            return None
        return [b.const(number, value.dtype, value.shape) for value in op.results]

    return change


def _operand(place):
    def change(op, b):
        if op.kind in ops.LOOPS and place == 0:
            return op.args[len(op.args) - len(op.results) :]
        if op.kind is ops.IF and place < 2:
            b.block.ops += op.regions[place].ops
            return op.regions[place].results
        fits = place < len(op.args) and [op.args[place].type] == [v.type for v in op.results]
        return [op.args[place]] if fits else None

    return change


def _without_unused_parameters(case, fails):
    function = clone(case.function)
    uses, shared = use_counts(function), ("x", "y") if case.overlap else ()
    function.body.params = [p for p in function.params if uses[p] or p.name in shared]
    function.promises = {param: function.promises[param] for param in function.params}
    numbers = {param.name: case.numbers[param.name] for param in function.params}
    fewer = replace(case, function=function, numbers=numbers)
    return fewer if fails(fewer) else case
