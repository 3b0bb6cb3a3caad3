"""Tiles that are too tall for a CPU, which it takes a few rows at a time."""

import numpy as np
import pytest

from support.guarded import guarded
from support.ir_text import arguments
from support.lowered import all_of, lowered, stage
from tilery_compiler.driver import Compilation
from tilery_compiler.ir import ops
from tilery_compiler.ir.types import I32
from tilery_compiler.targets.cpu.codegen.storage import Storage
from tilery_compiler.targets.cpu.machine import machine_for
from tilery_compiler.targets.cpu.ops import PRODUCT

PRODUCT_OF = """
    r = {first} + arange(16)[:, None]
    c = i32(program_id(0)) * 64 + arange(64)[None, :]
    k = arange(32)
    acc = zeros([16, 64], f32)
    for i in range(0, 64, 32) {{
        a = load(x + (r - {first}) * 64 + (i + k)[None, :])
        acc += dot(a, load(x + (i + k)[:, None] * n + c, mask=c < n))
    }}
    store(y + (r - {first}) * n + c, {result}, mask=(r < {rows}) & (c < n))"""


@pytest.mark.parametrize(
    ("rows", "result", "taken"),
    [(1, "acc", 1), (3, "acc", 4), (9, "acc", 16), ("n", "acc", 16), (1, "cumsum(acc, 0)", 16)],
)
def test_a_product_takes_only_the_rows_that_a_constant_leaves(rows, result, taken):
    function = stage("cpu", PRODUCT_OF.format(first=0, rows=rows, result=result))
    (product,) = all_of(function.body, PRODUCT)
    assert product.result.shape[0] == taken


@pytest.mark.parametrize("rows", [1, 3])
def test_every_row_that_is_stored_is_computed(rows):
    body = PRODUCT_OF.format(first="pitch", rows=rows, result="acc")
    kernel, ids = Compilation("cpu", {"tile": lowered(body)}).executable, np.zeros(1, np.int32)
    for n in (16, 100, 1500):
        x = guarded(np.random.default_rng(n).integers(-4, 5, (64, n)).astype(np.float32))
        for first in (0, -1, -6, -40, 5):
            y, expected = (
                guarded(np.zeros((16, n), np.float32)),
                x.ravel()[:1024].reshape(16, 64) @ x,
            )
            expected[max(rows - first, 0) :] = 0
            kernel.launch((-(-n // 64), 1, 1), arguments(x, y, ids, n, first))
            np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(
    "terms",
    [
        "sum(load(x + r[:, None] * n + c[None, :], mask=inside) * load(x + c)[None, :], 1)",
        "ravel(dot(load(x + c)[None, :], load(x + c[:, None] + r * n, mask=trans(inside))))",
    ],
    ids=["sums", "a product of one row"],
)
def test_a_loop_along_many_rows_finishes_a_few_at_a_time(terms):
    body = f"""r = i32(program_id(0)) * 128 + arange(128)
        total = zeros([128], f32)
        for start in range(0, n, 64) {{
            c = start + arange(64)
            inside = (r < pitch)[:, None] & (c < n)[None, :]
            total += {terms}
        }}
        store(y + r, total, mask=r < pitch)"""
    function = stage("cpu", body)
    assert {op.result.shape for op in all_of(function.body, ops.LOAD)} == {(64,), (16, 64)}
    x = guarded(np.random.default_rng(0).integers(-4, 5, (150, 100)).astype(np.float32))
    y, kernel = guarded(x[:, 0].copy()), Compilation("cpu", {"tile": lowered(body)}).executable
    kernel.launch((2, 1, 1), arguments(x, y, np.zeros(1, np.int32), 100, 150))
    np.testing.assert_array_equal(y, x @ x[0])


@pytest.mark.parametrize(("rows", "is_kept"), [(4, False), (16, True)])
def test_a_product_of_few_rows_computes_its_right_operand_as_it_reads_it(rows, is_kept):
    body = f"""r, k = arange({rows})[:, None], arange(64)
        levels = load(ids + k[:, None] * 64 + k[None, :]) & 15
        weights = f32(levels) * load(x + k)[None, :]
        store(y + r * 64 + k[None, :], dot(load(x + r * 64 + k[None, :]), weights))"""
    function = stage("cpu", body)
    storage, (product,) = (
        Storage(function, machine_for("x86-64-v3")),
        all_of(function.body, PRODUCT),
    )
    assert storage.is_lazy(product["b"]) != is_kept
    assert any(b.table for tile, b in storage.buffers.items() if tile.element is I32) != is_kept

    rng = np.random.default_rng(rows)
    x, y = rng.integers(-4, 5, (rows, 64)).astype(np.float32), np.zeros((rows, 64), np.float32)
    ids = guarded(rng.integers(0, 256, (64, 64), np.int32))
    kernel = Compilation("cpu", {"tile": lowered(body)}).executable
    kernel.launch((1, 1, 1), arguments(x, y, ids, 0, 0))
    np.testing.assert_array_equal(y, x @ ((ids & 15) * x[0]))
