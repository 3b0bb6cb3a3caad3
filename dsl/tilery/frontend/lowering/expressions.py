"""Expressions. Python's rules hold among compile-time values, and the language's otherwise."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import MethodType
from typing import Any, TypeAlias

from tilery.frontend.lowering import calls, names, precision
from tilery.frontend.lowering.branches import CHOICE, branch
from tilery.frontend.lowering.state import Lowering
from tilery.frontend.nodes import IndexKeyword, PaddedRead, placed, span_of
from tilery.frontend.tile_file import TileKernel
from tilery.language import arguments, limits
from tilery.language.constant_arithmetic import OPERATORS, size_of
from tilery.language.constants import plain
from tilery.language.places import ArrayParameter, Place
from tilery.language.ranges import LoopRange
from tilery.language.records import Record
from tilery.language.semantic import convert
from tilery.language.shapes import item
from tilery.language.values import (
    Aggregate,
    Table,
    describe,
    is_number,
    is_runtime,
    leaves,
    tensor,
    with_leaves,
)
from tilery_compiler.diagnostics import CompileError
from tilery_compiler.ir.types import BOOL

#: A value, with the node that it came from.
Located: TypeAlias = tuple[ast.AST, Any]

#: Copying this many items of a tuple takes about as long as making an op.
_ITEMS_IN_A_STEP = 64
_CONVERSIONS: dict[str, Callable[[object], str]] = {"r": repr, "s": str, "a": ascii}


def evaluate(low: Lowering, node: ast.expr) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name():
            return low.seen(node, names.lookup(low, node))
        case ast.Attribute(owner, name):
            subject = located(low, owner)
            with low.at(node, subject):
                found = names.attribute(low, subject[1], name)
                return low.seen(node, precision.rearranged(subject[1], found))
        case ast.UnaryOp(op, operand):
            return low.seen(node, apply(low, node, op, located(low, operand)))
        case ast.BinOp(left, op, right):
            return low.seen(node, apply(low, node, op, located(low, left), located(low, right)))
        case ast.BoolOp(op, values):
            return low.seen(node, _connect(low, node, op, (located(low, x) for x in values)))
        case ast.Compare():
            return low.seen(node, _connect(low, node, ast.And(), _comparisons(low, node)))
        case ast.Tuple(items) | ast.List(items):
            return _bounded(low, node, tuple(value for _, value in _spread(low, items)))
        case ast.Slice(lower, upper, step):
            return slice(*(part and evaluate(low, part) for part in (lower, upper, step)))
        case ast.Subscript() | PaddedRead():
            return low.seen(node, _read(low, node))
        case ast.Call():
            return low.seen(node, call(low, node))
    return _evaluate_python_only(low, node)


def _evaluate_python_only(low: Lowering, node: ast.expr) -> Any:
    match node:
        case ast.IfExp():
            return _choose(low, node)
        case ast.Lambda(parameters, value):
            body: list[ast.stmt] = [placed(ast.Return(value), span_of(value))]
            function = ast.FunctionDef("lambda", parameters, body, [], None)
            return closure(low, placed(function, span_of(node)))
        case ast.NamedExpr(target, value):
            named = evaluate(low, value)
            with low.at(node):
                names.assign(low, target, named)
            return low.frame.variables[target.id]
        case ast.ListComp(value, clauses) | ast.GeneratorExp(value, clauses):
            return tuple(evaluate(low, value) for _ in _comprehension(low, clauses))
        case ast.Set(items):
            return frozenset(key_of(low, each) for each in items)
        case ast.Dict(keys, values):
            table = Table()
            for key, value in zip(keys, values, strict=True):
                table.update({key_of(low, key): evaluate(low, value)} if key else _dict(low, value))
            return table
        case ast.DictComp(key, value, clauses):
            trips = _comprehension(low, clauses)
            return Table({key_of(low, key): evaluate(low, value) for _ in trips})
        case ast.JoinedStr(parts):
            return "".join(evaluate(low, part) for part in parts)
        case ast.FormattedValue(source, conversion, spec):
            shown = evaluate(low, source)
            with low.at(node), low.running_python("this text"):
                shown = _CONVERSIONS[chr(conversion)](shown) if conversion > 0 else shown
                return format(shown, evaluate(low, spec) if spec else "")
    raise unsupported(low, node)


def unsupported(low: Lowering, node: ast.AST) -> CompileError:
    message = f"Python's `{type(node).__name__}` cannot be used here in a kernel"
    return low.error_at(node, "unsupported", message)


def _bounded(low: Lowering, node: ast.AST, value: Any) -> Any:
    """A compile-time value that has just been computed, which counts as a step or more."""
    size = size_of(value) if isinstance(value, tuple) else 0
    if size > limits.SEQUENCE_LENGTH:
        raise limits.exceeded("this tuple's size", limits.SEQUENCE_LENGTH, low.span(node))
    low.builder.step(1 + size // _ITEMS_IN_A_STEP)
    return value


def located(low: Lowering, node: ast.expr) -> Located:
    return node, evaluate(low, node)


def closure(low: Lowering, function: ast.FunctionDef) -> names.Closure:
    defaults = calls.default_nodes(function.args).items()
    return names.Closure(function, low.frame, {n: evaluate(low, value) for n, value in defaults})


def apply(low: Lowering, node: ast.AST, op: ast.AST, *operands: Located) -> Any:
    symbol, on_constants = OPERATORS[type(op)]
    values = [value for _, value in operands]
    # A record has whatever operators its class defines.
    has_runtime = any(isinstance(value, tensor | Aggregate) for value in values)
    has_runtime &= not isinstance(values[0], Record)
    # A tile never equals None or a string.
    is_foreign = any(value is None or isinstance(value, str) for value in values)
    with low.at(node, *operands), low.running_python(f"this `{symbol}`"):
        if has_runtime and is_foreign and symbol in ("==", "!="):
            return symbol == "!="
        if has_runtime and not isinstance(op, ast.Is | ast.IsNot):
            return precision.compute(low, low.operator(symbol), *values)
        return low.traced(symbol, values, plain(_bounded(low, node, on_constants(*values))))


def _comparisons(low: Lowering, node: ast.Compare) -> Iterator[Located]:
    left = located(low, node.left)
    for op, comparator in zip(node.ops, node.comparators, strict=True):
        right = located(low, comparator)
        yield node, apply(low, node, op, left, right)
        left = right


def _connect(low: Lowering, node: ast.AST, op: ast.boolop, operands: Iterable[Located]) -> Any:
    """`and` or `or`. A compile-time operand can end it early; run-time ones combine by lane."""
    symbol, decisive = ("or", True) if isinstance(op, ast.Or) else ("and", False)
    runtime: list[Located] = []
    value = None
    for source, value in operands:
        if isinstance(value, tensor):
            runtime.append((source, value))
        elif _truth(low, source, value) is decisive:
            break
    # After run-time numbers, a last compile-time number is the value of some lanes.
    if type(value) in (int, float) and value and any(x._element is not BOOL for _, x in runtime):
        runtime.append((node, value))
    elif not runtime or (not isinstance(value, tensor) and bool(value) is decisive):
        return value
    with low.at(node, *runtime):
        result = runtime[0][1]
        for _, other in runtime[1:]:
            result = precision.compute(low, low.operator(symbol), result, other)
        return result


def _truth(low: Lowering, node: ast.AST, value: object) -> bool:
    with low.at(node, (node, value)), low.running_python("this condition"):
        if isinstance(value, ArrayParameter):
            hint = f"`{value.name} is not none` tells whether an optional array was given"
            raise low.error("bad-condition", "an array is neither true nor false", hint)
        low.builder.decisions += 1
        return bool(low.traced("bool", [value], value))


def condition_of(low: Lowering, node: ast.expr) -> bool | tensor:
    """A condition as a Python bool, or as a run-time scalar one."""
    value = evaluate(low, node)
    if not isinstance(value, tensor):
        return _truth(low, node, value)
    with low.at(node, (node, value)):
        if value.numel != 1:
            hint = "`where` chooses lane by lane; `max(condition)` tells whether any lane is true"
            message = f"a condition must be a scalar, not {describe(value)}"
            raise low.error("bad-condition", message, hint)
        return convert(item(value), BOOL)


def _choose(low: Lowering, node: ast.IfExp) -> Any:
    condition = condition_of(low, node.test)
    if isinstance(condition, bool):
        return evaluate(low, node.body if condition else node.orelse)

    def give(value: ast.expr) -> None:
        chosen = evaluate(low, value)
        low.frame.variables[CHOICE] = chosen

    with low.at(node):
        branch(low, condition, lambda: give(node.body), lambda: give(node.orelse))
    return low.frame.variables.pop(CHOICE)


def items_of(low: Lowering, node: ast.expr, value: object) -> Iterable[Any]:
    """The items of a sequence whose length is known at compile time. Each is a step."""
    with low.at(node, (node, value)):
        if isinstance(value, tuple | range | LoopRange | str | Table):
            return low.builder.trips(iter(value))
        if isinstance(value, dict):
            return low.builder.trips(iter(_contents(low, value, dict.keys)))
        hint = "a loop runs over `range(...)`, `static_range(...)` or a tuple"
        raise low.error("bad-type", f"cannot iterate over {describe(value)}", hint)


def key_of(low: Lowering, node: ast.expr) -> Any:
    key = evaluate(low, node)
    with low.at(node, (node, key)), low.running_python("this key"):
        hash(key := _known(key, "a key"))
    return key


def _known(key: Any, what: str) -> Any:
    if isinstance(key, slice):
        return slice(*_known((key.start, key.stop, key.step), what))
    return with_leaves(key, iter([arguments.known(leaf, what) for leaf in leaves(key)]))


def _dict(low: Lowering, node: ast.expr) -> dict[Any, Any]:
    """What `**` spreads."""
    if not isinstance(value := evaluate(low, node), dict):
        raise low.error_at(node, "bad-call", f"cannot spread {describe(value)} with `**`")
    return value if isinstance(value, Table) else dict(_contents(low, value, dict.items))


def _contents(low: Lowering, host: dict[Any, Any], view: Any) -> tuple[Any, ...]:
    return tuple(low.read_from_python(host, view.__name__, lambda: tuple(view(host))))


def _comprehension(low: Lowering, clauses: Sequence[ast.comprehension]) -> Iterator[None]:
    """Pauses at each item, with its names set."""
    own = names.assigned_in([clause.target for clause in clauses], {})
    hidden = {name: value for name, value in low.frame.variables.items() if name in own}
    yield from _comprehend(low, clauses)
    low.frame.variables = {n: v for n, v in low.frame.variables.items() if n not in own} | hidden


def _comprehend(low: Lowering, clauses: Sequence[ast.comprehension]) -> Iterator[None]:
    if not clauses:
        yield
        return
    clause = clauses[0]
    for each in items_of(low, clause.iter, evaluate(low, clause.iter)):
        names.bind(low, clause.target, each)
        if all(_truth(low, test, evaluate(low, test)) for test in clause.ifs):
            yield from _comprehend(low, clauses[1:])


def _spread(low: Lowering, nodes: Sequence[ast.expr]) -> list[Located]:
    values: list[Located] = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            values += [(node, v) for v in items_of(low, node.value, evaluate(low, node.value))]
        else:
            values.append(located(low, node))
    return values


def index_nodes(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def place(
    low: Lowering,
    node: ast.Subscript,
    array: ArrayParameter,
    *,
    is_read: bool = False,
    is_padded: bool = False,
) -> Place:
    nodes = index_nodes(node)
    indices = _spread(low, [index for index in nodes if not isinstance(index, IndexKeyword)])
    named = {key.name: located(low, key.value) for key in nodes if isinstance(key, IndexKeyword)}
    if "border" in named and (is_padded or not is_read):
        message = "`border` and `else` both say what lies outside the array"
        hint = "keep one of them"
        if not is_read:
            message, hint = "only a read takes a `border`", "what is stored outside is dropped"
        raise low.error_at(named["border"][0], "bad-index", message, hint)
    with low.at(node, (node.value, array), *indices, *named.values()):
        given = [
            index[1] if "border" in named else _from_end(low, array, axis, *index)
            for axis, index in enumerate(indices)
        ]
        return array.at(given, **{name: value for name, (_, value) in named.items()})


def _from_end(low: Lowering, array: ArrayParameter, axis: int, node: ast.AST, index: Any) -> Any:
    """A negative literal counts from the end. What arithmetic takes below 0 is outside."""
    if type(index) is not int or not -(2**63) <= index < 0 or axis >= len(array.shape):
        return index
    head = node
    while isinstance(head, ast.BinOp) and not isinstance(head.op, ast.Add):
        head = head.left
    match node:
        case ast.UnaryOp(ast.USub(), ast.Constant()):
            return array._attribute("shape")[axis] + index
        case ast.Name(name) if name in low.frame.variables and name not in low.frame.constants:
            return index
    if isinstance(node, ast.Name) or isinstance(head, ast.UnaryOp):
        message = f"this index is {index}, which is outside `{array.name}`"
        hint = f"only a literal counts from the end: add `{array.name}.shape[{axis}]` to it"
        raise low.error_at(node, "bad-index", message, hint)
    return index


def _read(low: Lowering, node: ast.Subscript | PaddedRead) -> Any:
    subscript = node.read if isinstance(node, PaddedRead) else node
    subject = evaluate(low, subscript.value)
    if isinstance(subject, ArrayParameter):
        elements = place(low, subscript, subject, is_read=True, is_padded=subscript is not node)
        padding = [located(low, node.padding)] if isinstance(node, PaddedRead) else []
        with low.at(subscript, *padding):
            return elements.read_or(padding[0][1]) if padding else elements.read()
    if isinstance(node, PaddedRead):
        message = f"`else` needs an array read on its left, but this is {describe(subject)}"
        raise low.error_at(subscript.value, "else-without-read", message, "use `where`")
    return _part(low, node, subject)


def _part(low: Lowering, node: ast.Subscript, subject: Any) -> Any:
    """A subscript of anything but an array."""
    for index in index_nodes(node):
        if isinstance(index, IndexKeyword):
            message = f"only an array is indexed with a `{index.name}`"
            raise low.error_at(index, "bad-index", message)
    index = evaluate(low, node.slice)
    with low.at(node, (node.value, subject), (node.slice, index)), low.running_python("this item"):
        if is_runtime(index) and (scalar := _scalar_parameter(low, node.value, subject)):
            sized = f"an array's type has its sizes, as in `{scalar}: f32[M, N]`"
            raise low.error("bad-index", f"`{scalar}` is a scalar, so it cannot be indexed", sized)
        low.traced("[]", [index], subject)
        if isinstance(subject, tensor | Record):
            return precision.rearranged(subject, plain(subject[index]))  # type: ignore[index]
        if subject is None or is_number(subject):
            hint = "test an optional array with `is not none` first" if subject is None else None
            raise low.error("bad-index", f"{describe(subject)} cannot be indexed", hint)
        key = _known(index, "an index into a tuple")
        if isinstance(subject, tuple | str | Table):
            return subject[key]
        return low.read_from_python(subject, f"[{key!r}]", lambda: subject[key])


def _scalar_parameter(low: Lowering, node: ast.expr, value: object) -> str | None:
    """Its name, if it is one of a `.tile` kernel's own."""
    is_scalar = isinstance(value, tensor) and not value.shape and value._element.kind != "pointer"
    kernel = low.frame.definition
    if is_scalar and isinstance(kernel, TileKernel) and isinstance(node, ast.Name):
        return node.id if node.id in kernel.signature.by_name else None
    return None


def call(low: Lowering, node: ast.Call, *, is_used: bool = True) -> Any:
    function = evaluate(low, node.func)
    if not is_used and (advice := getattr(function, "unused_result_advice", None)) is not None:
        message = f"the result of `{ast.unparse(node.func)}` is not used"
        raise low.error_at(node, "unused-result", message, advice or None)
    takes_place = hasattr(function, "takes_place") and not isinstance(function, MethodType)

    def pointer(argument: ast.expr) -> Located:
        if not (takes_place and isinstance(argument, ast.Subscript)):
            return located(low, argument)
        subject = evaluate(low, argument.value)
        if isinstance(subject, ArrayParameter):
            return argument, place(low, argument, subject)
        return argument, _part(low, argument, subject)

    if takes_place and node.args and not isinstance(node.args[0], ast.Starred):
        positional = [pointer(node.args[0]), *_spread(low, node.args[1:])]
    else:
        positional = _spread(low, node.args)
    named: dict[str, Located] = {}
    for keyword in node.keywords:
        source = keyword.value
        if keyword.arg is None:
            named |= {name: (source, value) for name, value in _dict(low, source).items()}
        else:
            named[keyword.arg] = (
                pointer(source) if keyword.arg == "pointer" else located(low, source)
            )
    receiver = getattr(function, "__self__", None)
    subjects = [(node.func.value, receiver)] if isinstance(node.func, ast.Attribute) else []
    with low.at(node, *subjects, *positional, *named.values()):
        keywords = {name: value for name, (_, value) in named.items()}
        return calls.call(low, function, [value for _, value in positional], keywords)
