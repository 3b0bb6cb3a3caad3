import pytest

from support.lowered import all_of, lowered
from tilery_compiler.ir import ops
from tilery_compiler.ir.printer import print_function
from tilery_compiler.passes import optimize

ALIGNED = "multiple_of(x, 16)"


@pytest.mark.parametrize(
    ("pointers", "widths"),
    [
        (f"{ALIGNED} + n + arange(8)", None),
        (f"{ALIGNED} + multiple_of(n, 4) + arange(8)", (4,)),
        (f"{ALIGNED} + multiple_of(n, 2) + arange(8)", (2,)),
        (f"{ALIGNED} + max_contiguous(multiple_of((n + arange(8)) % n, 8), 8)", (4,)),
        (f"{ALIGNED} + max_contiguous((n + arange(8)) % n, 8)", None),
        ("multiple_of(x + n + arange(8), 16)", (4,)),
        (f"{ALIGNED} + multiple_of(n + arange(8), 4)[:, None] + arange(8)[None, :]", None),
        (f"{ALIGNED} + multiple_of(n * arange(8), 4)[:, None] + arange(8)[None, :]", (1, 4)),
        (f"{ALIGNED} + max_constancy((n + arange(8)) // n * 4, 2) + arange(8)", (2,)),
    ],
)
def test_hints_become_widths(pointers, widths):
    function = optimize(lowered(f"store({pointers}, 1)"))
    (store,) = all_of(function.body, ops.STORE)
    assert store.attrs.get("widths") == widths
    assert not all_of(function.body, ops.HINT)


def test_hints_hide_nothing_from_other_passes():
    loop = "p = x + arange(3)\nfor k in range(n) {{\nstore(p, 1)\np = {} }}"
    plain, hinted = (optimize(lowered(loop.format(p))) for p in ("p + 3", "multiple_of(p + 3, 4)"))
    kinds = [[op.kind for op in function.body.walk()] for function in (plain, hinted)]
    assert kinds[0] == kinds[1], print_function(hinted)
