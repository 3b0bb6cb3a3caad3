"""The counts of a launch, against what its kernel's formula takes."""

import numpy as np
import pytest

from support.specs import write_spec
from tilery.launch.dispatch import Dispatcher
from tilery.launch.executor import execute
from tilery.specfile.reader import load_spec
from tilery_compiler.counting import CountedKernel
from tilery_compiler.driver import Compilation


@pytest.fixture
def counted(tmp_path, target):
    def count(kernel, grid, **arrays):
        """The launch's work, and the call's results."""
        write_spec(tmp_path, kernel, f"launch: {{grid: {grid}}}")
        call = Dispatcher(load_spec(tmp_path / "k.yaml")).prepare((), arrays, "cpu")
        works = []

        def launch(planned, variant, arguments):
            kernel = CountedKernel(variant.compilation.artifact("optimized"))
            start = "optimized" if target == "cpu" else "tile"
            code = Compilation(target, {start: kernel.function}).executable
            works.append(kernel.launch(code, planned.grid, arguments))

        execute(call.plan, call.frame, None, launch)
        return works[0], *call.results()

    return count


def by_line(counts):
    lines = {}
    for span, count in counts.items():
        lines[span.line] = lines.get(span.line, 0) + count
    return lines


def test_padding_and_index_arithmetic_are_no_work(counted):
    kernel = """kernel k(x: f64[N], out y: f32[N]) {
        i = program_id(0) * 64 + arange(64)
        v = x[i]
        y[i] = v * v + 1
    }"""
    work, y = counted(kernel, "[2]", x=np.full(70, 3.0))
    assert (y == 10).all()
    assert by_line(work.operations) == {4: 2 * 70}
    assert work.double_operations == 2 * 70
    assert by_line(work.accessed) == {3: 8 * 70, 4: 4 * 70}
    assert work.traffic == (8 * 70, 4 * 70)


def test_a_ragged_product_reads_its_operands_more_often_than_memory_must(counted):
    kernel = """kernel k(a: f32[M, K], b: f32[K, N], out c: f32[M, N]) {
        rows, cols = program_id(0) * 16 + arange(16), program_id(1) * 16 + arange(16)
        acc = zeros([16, 16], f32)
        for k in range(0, K, 16) {
            acc += dot(a[rows, k + arange(16)], b[k + arange(16), cols])
        }
        c[rows, cols] = acc
    }"""
    m, n, k = 20, 37, 41
    a, b = np.ones((m, k), np.float32), np.ones((k, n), np.float32)
    work, c = counted(kernel, "[2, 3]", a=a, b=b)
    assert (c == k).all()
    assert work.operations.total() == 2 * m * n * k
    assert by_line(work.accessed) == {5: 3 * a.nbytes + 2 * b.nbytes, 7: c.nbytes}
    assert work.traffic == (a.nbytes + b.nbytes, c.nbytes)


def test_trips_and_branches_that_depend_on_data(counted):
    kernel = """kernel k(steps: i32[N], inout y: f32[N], inout odd: i32[1]) {
        i = program_id(0)
        left = steps[i]
        while left > 0 {
            if left % 2 == 1 {
                atomic_add(odd[0], 1)
            } else {
                y[i] = sqrt(y[i])
            }
            left -= 1
        }
    }"""
    steps, odd = np.int32([1, 0, 200, 3]), np.zeros(1, np.int32)
    work, *_ = counted(kernel, "[N]", steps=steps, y=np.ones(4, np.float32), odd=odd)
    assert odd == 103
    assert by_line(work.accessed) == {3: 16, 6: 8 * 103, 8: 8 * 101}
    assert by_line(work.operations)[8] == 101
    assert 0.95 < work.longest_program < 1


def test_a_reduction_counts_the_lanes_that_hold_data(counted):
    kernel = """kernel k(x: i32[M, N], out y: i32[M]) {
        y[program_id(0)] = sum(x[program_id(0), arange(128)])
    }"""
    work, y = counted(kernel, "[M]", x=np.ones((4, 100), np.int32))
    assert (y == 100).all()
    assert work.operations.total() == 400
    assert work.longest_program == 0.25
