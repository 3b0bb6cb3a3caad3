"""Random index expressions, on which the prover must agree with brute force in plain Python.

A kernel starts as one of a few right patterns, and then has parts replaced at random. Its
expressions are valid both in a `.tile` file and in Python.
"""

import random
import re
from collections import defaultdict
from dataclasses import dataclass, replace

from support.proofs import tile_claims

#: Brute force tries each size up to this, and any other that the prover names.
LARGEST = 40
_BLOCKS = ["1", "2", "3", "4", "8", "where(N > 9, 4, 2)", "min(next_power_of_2(N), 8)"]
_GRIDS = ["cdiv(N, B)", "N // B", "N // B + 1", "min(cdiv(N, B), 3)", "2", "N", "cdiv(N, 2 * B)"]
_DIVISORS = ["2", "3", "-2", "B", "G", "N", "(P + 1)", "(N - 3)"]


def _quotient(x, y):
    """A kernel's rounds toward zero."""
    return y and abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


_FUNCTIONS = {
    "minimum": min,
    "maximum": max,
    "min": min,
    "abs": abs,
    "i64": int,
    "cdiv": lambda x, y: (x + y - 1) // y,
    "where": lambda test, x, y: x if test else y,
    "next_power_of_2": lambda n: 1 << (n - 1).bit_length(),
    "wrapped": lambda x: (x + 128) % 256 - 128,
    "quotient": _quotient,
    "remainder": lambda x, y: x - _quotient(x, y) * y,
}
_HELPERS = """}
fn wrapped(x) { return i64(i8(x)) }
fn quotient(x, y) { return i64(x) // y }
fn remainder(x, y) { return i64(x) % y"""


@dataclass(frozen=True)
class Kernel:
    """`P` is the program, `G` the grid, `L` the lane and `t` the loop's index."""

    grid: str
    index: str
    loop: tuple[str, str, str] = ("0", "1", "1")
    mask: str = "L >= 0"
    branch: str = "P >= 0"
    #: Where it reads the output, if it does.
    read: str | None = None
    block: str = "4"
    is_raw: bool = False
    uses_while: bool = False

    def source(self):
        if self.is_raw:
            parameters = "y: *f32, N: i64, const B"
            read = f"load(y + ({self.read}) + 0 * L, mask=on)"
            store = f"store(y + i, {read if self.read else 0.5} + P, mask=on)"
        else:
            parameters = f"{'inout' if self.read else 'out'} y: f32[N], const B"
            read = f"(y[({self.read}) + 0 * L, mask=on] else 0)"
            store = f"y[i, mask=on] = {read if self.read else 0.5} + P"
        start, stop, step = self.loop
        head, tail = f"for t in range(i64({start}), {stop}, {step})", ""
        if self.uses_while:
            head, tail = f"t = i64({start})\nwhile t < {stop}", f"t += {step}"
        body = f"""P, G, L = i64(program_id(0)), i64(num_programs(0)), i64(arange(B))
            {head} {{
            i = ({self.index}) + 0 * L
            on = ({self.mask}) & (L >= 0)
            if {self.branch} {{ {store} }}
            {tail}
            }}
            {_HELPERS}"""
        return parameters, body

    def spec(self):
        role = "inout" if self.read else "out"
        params = f'params: {{y: "{role} f32[N]"}}\n' * self.is_raw
        return f'{params}launch: {{grid: "{self.grid}", constants: {{B: "{self.block}"}}}}'

    def faults(self, size):
        """The claims that fail for one size."""
        names = {**_FUNCTIONS, "N": size}
        names["B"] = eval(self.block, names)
        names["G"] = eval(self.grid, names)
        texts = (self.index, self.mask, self.branch, self.read or "0", ", ".join(self.loop))
        index, mask, branch, read, loop = (compile(text, "", "eval") for text in texts)
        writers, readers = defaultdict(set), defaultdict(set)
        for program in range(names["G"]):
            for trip in range(*eval(loop, names | {"P": program})):
                for lane in range(names["B"]):
                    here = names | {"P": program, "t": trip, "L": lane}
                    if eval(branch, here) and eval(mask, here):
                        writers[eval(index, here)].add(program)
                        if self.read:
                            readers[eval(read, here)].add(program)
        inside = set(range(size))
        shared = (at for at in writers if len(writers[at] | readers.get(at, set())) > 1)
        found = {
            "written": not inside <= writers.keys(),
            "race": not inside.isdisjoint(shared),
            "inside": not inside >= {*writers, *readers},
        }
        return {kind for kind, fails in found.items() if fails}


_RIGHT = [
    Kernel("cdiv(N, B)", "P * B + L"),
    Kernel("cdiv(N, B)", "N - 1 - (P * B + L)"),
    Kernel("cdiv(N, B)", "L * G + P"),
    Kernel("cdiv(N, B)", "(G - 1 - P) * B + L"),
    Kernel("cdiv(N, 2 * B)", "(P * 2 + t) * B + L", ("0", "2", "1")),
    Kernel("min(cdiv(N, B), 3)", "t + L", ("P * B", "N", "G * B")),
    Kernel("2", "(t + L) * 2 + P", ("0", "N", "B")),
    Kernel("2 * cdiv(N, 2 * B)", "(quotient(P, 2) * B + L) * 2 + remainder(P, 2)"),
    Kernel("3 * cdiv(N, B)", "(remainder(P, 3) * quotient(G, 3) + quotient(P, 3)) * B + L"),
]


def _number(rng, leaves, depth):
    if depth == 0 or rng.random() < 0.25:
        return rng.choice([*leaves, *"0123"])
    x, y = (_number(rng, leaves, depth - 1) for _ in "xy")
    by = rng.choice(_DIVISORS)
    return rng.choice(
        [
            *(f"({x} {symbol} {y})" for symbol in "++--*"),
            *(f"{name}({x}, {by})" for name in ("quotient", "remainder")),
            *(f"{name}(i64({x}), {y})" for name in ("minimum", "maximum")),
            f"where({_test(rng, leaves)}, i64({x}), {y})",
            f"(i64({x}) {rng.choice(['>> 1', '<< 1', '& 3', '& -4', '^ 1'])})",
            rng.choice([f"abs(i64({x}))", f"wrapped({x} * 40)"]),
        ]
    )


def _test(rng, leaves):
    symbol = rng.choice(["<", "<=", "==", "!=", ">"])
    return f"(i64({rng.choice(leaves)}) {symbol} {_number(rng, leaves, 1)})"


def _mutated(rng, text, leaves):
    """With one name or number replaced, or put into a larger expression."""
    found = rng.choice(list(re.finditer(r"\b([A-Zt]|\d+)\b", text)))
    new = _number(rng, rng.choice([leaves, [found[0], found[0], *leaves[:1]]]), rng.randint(1, 2))
    return f"{text[: found.start()]}{new}{text[found.end() :]}"


def random_kernel(seed):
    rng, scalars = random.Random(seed), ["P", "G", "N", "B"]
    lanes = [*scalars, "t", "L"]
    k = replace(rng.choice(_RIGHT), block=rng.choice(_BLOCKS), uses_while=rng.random() < 0.2)
    changes = [
        lambda: {"index": _mutated(rng, k.index, lanes)},
        lambda: {"index": _mutated(rng, k.index, lanes)},
        lambda: {"grid": rng.choice(_GRIDS)},
        lambda: {"mask": _test(rng, lanes)},
        lambda: {"branch": _test(rng, [*scalars, "t"])},
        lambda: {"loop": (*(_mutated(rng, end, scalars) for end in k.loop[:2]), k.loop[2])},
        lambda: {"read": rng.choice([k.index, _mutated(rng, k.index, lanes)])},
    ]
    for _ in range(rng.choice([0, 1, 1, 1, 2])):
        k = replace(k, **rng.choice(changes)())
    if rng.random() < 0.35:
        ends = [f"(({k.index}) >= 0)", f"(({k.index}) {rng.choice(['<', '<', '<', '<='])} N)"]
        k = replace(k, is_raw=True, mask=" & ".join([f"({k.mask})", *ends[rng.random() < 0.2 :]]))
    return k


def compare(seed, folder):
    """How each claim ends. Raises if brute force disagrees."""
    kernel = random_kernel(seed)
    claims = tile_claims(folder, *kernel.source(), kernel.spec())
    failing = {size: kernel.faults(size) for size in range(1, LARGEST + 1)}
    ends = []
    for kind, claim in claims.items():
        first = next((size for size, kinds in failing.items() if kind in kinds), None)
        end = claim.end
        if end == "proved":
            assert first is None, f"seed {seed}: {claim}, but it fails for N = {first}: {kernel}"
        elif end == "refuted":
            size = int(re.search(r"with N = (\d+)$", claim.verdict.message)[1])
            assert kind in kernel.faults(size), f"seed {seed}: a false alarm: {claim}: {kernel}"
            end += "" if first in (None, size) else ", but not at its smallest"
        else:
            end += ", and false" if first else ""
        ends.append(end)
    return ends
