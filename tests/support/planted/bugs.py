"""Ordinary mistakes, each as an edit to a right kernel or to its spec.

The table was written before any tool ran on it. Add to it, but drop no bug for being missed.
"""
# ruff: noqa: E501

from typing import NamedTuple

GRID, MASK, RACE, PADDING = "grid or loop bounds", "mask or address", "race", "padding"
CARRY, OVERFLOW, FORMULA = "state across tiles", "overflow or precision", "formula"


class Bug(NamedTuple):
    name: str
    kind: str
    spec: str
    file: str
    old: str
    new: str


def _in(spec, file, *edits):
    return [Bug(f"{spec}: {name}", kind, spec, file, old, new) for name, kind, old, new in edits]


# fmt: off
LIBRARY = [
    *_in("add", "add.tile",
        ("the program's number is not scaled", GRID, "program_id(0) * BLOCK", "program_id(0)")),
    *_in("softmax", "softmax.tile",
        ("pads with 0", PADDING, "x[row, cols] else -inf", "x[row, cols] else 0"),
        ("no peak is subtracted", OVERFLOW, "exp(v - max(v))", "exp(v)"),
        ("takes every row for a short one", GRID, "if N <= BLOCK", "if N > 0")),
    *_in("softmax", "common.tile",
        ("the total is not rescaled", CARRY, "total * decay + sum", "total + sum")),
    *_in("layer_norm", "layer_norm.tile",
        ("divides by the block", PADDING, "v - sum(v) / N", "v - sum(v) / BLOCK"),
        ("the total keeps the last block", CARRY, "total += sum", "total = sum"),
        ("eps is outside the root", FORMULA, "rsqrt(squares / N + eps)", "rsqrt(squares / N) + eps")),
    *_in("rms_norm", "rms_norm.tile",
        ("squares in the narrow type", OVERFLOW,
            "f32(x[row, start + arange(BLOCK)])", "x[row, start + arange(BLOCK)]"),
        ("the second loop forgets its start", MASK,
            "cols = start + arange(BLOCK)", "cols = arange(BLOCK)")),
    *_in("matmul", "matmul.tile",
        ("the loop drops a last part", GRID, "range(0, K, BK)", "range(0, K // BK * BK, BK)"),
        ("the product is not added up", CARRY, "acc += dot", "acc = dot"),
        ("steps by the wrong block", GRID, "range(0, K, BK)", "range(0, K, BN)")),
    *_in("linear", "linear.tile",
        ("the bias goes by rows", FORMULA, "f32(bias[cols])[None, :]", "f32(bias[rows])[:, None]")),
    *_in("attention", "attention.tile",
        ("the diagonal is hidden", FORMULA, "<= rows[:, None] + reach", "< rows[:, None] + reach"),
        ("the accumulator is not rescaled", CARRY, "acc * decay[:, None] + dot", "acc + dot")),
    *_in("argmax", "argmax.tile",
        ("the best starts at 0", PADDING, "best = -inf", "best = 0.0"),
        ("the place is within the block", CARRY, "max(v), start + argmax(v)", "max(v), argmax(v)")),
    *_in("cumsum", "cumsum.tile",
        ("the carry keeps one block", CARRY, "before += sum(v)", "before = sum(v)"),
        ("a chunk counts its own total", MASK, "earlier < program_id(1)", "earlier <= program_id(1)")),
    *_in("histogram", "histogram.tile",
        ("the loop steps by one block", GRID, "N, P * BLOCK)", "N, BLOCK)")),
    *_in("transpose", "transpose.tile",
        ("the count of tiles rounds down", GRID, "tiles = cdiv(M, BM)", "tiles = M // BM")),
    *_in("rope", "rope.tile",
        ("turns the other way", FORMULA, "a * c - b * s", "a * c + b * s"),
        ("stores one half twice", MASK, "rows, right] = a * s", "rows, left] = a * s")),
    *_in("embedding", "embedding.tile",
        ("the grid's axes are swapped", GRID, "block(0, BM), block(1, BD)", "block(1, BM), block(0, BD)")),
    *_in("dropout", "dropout.tile",
        ("every block draws the same numbers", CARRY, "rand(seed, i)", "rand(seed, arange(BLOCK))")),
]

SMALL = [
    *_in("square", "square.yaml",
        ("the grid rounds down", GRID, "cdiv(N, BLOCK)", "N // BLOCK")),
    *_in("square", "square.tile",
        ("the indices start at 1", MASK, "arange(BLOCK)", "arange(1, BLOCK + 1)")),
    *_in("row_max", "row_max.tile",
        ("pads with 0", PADDING, "arange(BLOCK)])", "arange(BLOCK)] else 0)")),
    *_in("row_max", "row_max.yaml",
        ("a row is longer than its block", GRID, "next_power_of_2(N)", "1024")),
    *_in("negate", "rows.tile",
        ("the store has no mask", MASK, "-v, mask=cols < n_cols)", "-v)"),
        ("the store has the input's stride", MASK, "row * n_cols", "row * row_stride")),
    *_in("double", "double.py",
        ("the mask lets one more through", MASK, "mask=i < n), mask=i < n", "mask=i <= n), mask=i <= n")),
    *_in("total", "total.tile",
        ("all programs store one part", RACE, "parts[program_id(0)] =", "parts[0] =")),
    *_in("total", "total.yaml",
        ("the last step has a fixed block", GRID, "next_power_of_2(P)", "64")),
    *_in("row_sums", "sums.tile",
        ("skips the first column", FORMULA, "n < N", "n in range(1, N)")),
]

POINTERS = [
    *_in("axpy", "pointers.py",
        ("a load has no mask", MASK, "y_ptr + offsets, mask=inside", "y_ptr + offsets"),
        ("the mask is of the block", MASK, "offsets < n", "tl.arange(0, BLOCK_SIZE) < n")),
    *_in("log_softmax", "pointers.py",
        ("pads with 0", PADDING, 'other=-float("inf")', "other=0.0"),
        ("no peak is subtracted", OVERFLOW, "scores - tl.max(scores, axis=0)", "scores"),
        ("the stride is not used", MASK, "row * x_stride", "row * width")),
    *_in("log_softmax", "log_softmax.yaml",
        ("the block is capped", GRID, "next_power_of_2(N)", '"min(next_power_of_2(N), 4096)"')),
    *_in("standardise", "pointers.py",
        ("the variance counts padding", PADDING,
            "tl.where(cols < width, values - tl.sum(values) / width, 0.0)",
            "values - tl.sum(values) / width"),
        ("computes in the narrow type", OVERFLOW, "other=0.0).to(tl.float32)", "other=0.0)")),
    *_in("product", "pointers.py",
        ("splits the grid by the wrong count", GRID, "across = tl.cdiv(N, BN)", "across = tl.cdiv(M, BM)"),
        ("the inner axis has no mask", MASK, "(rows < M) & (ks[None, :] < K)", "rows < M"),
        ("the loop rounds down", GRID, "range(tl.cdiv(K, BK))", "range(K // BK)"),
        ("the store's mask has an `or`", MASK, "(rows < M) & (cols < N)", "(rows < M) | (cols < N)")),
    *_in("sum_of_squares", "pointers.py",
        ("adds without an atomic", RACE,
            "tl.atomic_add(total_ptr, tl.sum", "tl.store(total_ptr, tl.load(total_ptr) + tl.sum")),
    *_in("sum_of_squares", "sum_of_squares.yaml",
        ("the total is not zeroed", CARRY, "f32[] = 0", "f32[]")),
    *_in("softplus", "pointers.py",
        ("the plain formula", OVERFLOW,
            "tl.maximum(v, 0) + tl.log(1 + tl.exp(-tl.abs(v)))", "tl.log(1 + tl.exp(v))"),
        ("the loop steps by one block", RACE, "n, tl.num_programs(0) * BLOCK)", "n, BLOCK)"),
        ("a capped grid has no loop", GRID, "n, tl.num_programs(0) * BLOCK)", "n, n)")),
    *_in("segment_sums", "pointers.py",
        ("the mask takes the next segment's first", MASK, "places < end", "places <= end"),
        ("the sums keep the last block", CARRY, "sums += tl.load", "sums = tl.load")),
]
# fmt: on

BUGS = {bug.name: bug for bug in (*LIBRARY, *SMALL, *POINTERS)}
