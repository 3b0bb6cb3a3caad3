"""Damages the project's own files at random, and gives each to what reads its kind.

A reader may succeed or raise a `TileryError`. Anything else is a fault.
"""

import random
import re
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np

import tilery
from support.lowered import lowered
from tilery.frontend.formatting import format_source
from tilery.frontend.fragments import parse_expression, parse_parameter
from tilery.frontend.signature import Signature
from tilery.frontend.sources import source_from_text
from tilery.frontend.tile_file import load_tile_file
from tilery.frontend.tile_names import tile_names
from tilery.plan.dry_run import plan_sample
from tilery.plan.samples import Sample
from tilery.plan.tuned import fitted, model_of
from tilery.plan.variants import Variants
from tilery.specfile.model import Winner
from tilery.specfile.reader import load_spec
from tilery.specfile.tuned import tuning_path, tuning_text
from tilery.tools.checking.compiling import compile_spec
from tilery.tools.checking.guessing import compile_kernel
from tilery.tools.checking.lints import spec_lints
from tilery_compiler.diagnostics import Source, Span, TileryError
from tilery_compiler.ir.parser import parse_function
from tilery_compiler.ir.printer import print_function
from tilery_compiler.ir.verifier import verify
from tilery_compiler.passes import optimize
from tilery_compiler.targets.nvidia.simulator.executable import SimulatedExecutable

KINDS = ("tile", "call", "spec", "expression", "ir", "tuning", "ptx")
LIBRARY = Path(__file__).parents[2] / "specs"

_TOKEN = re.compile(r'"[^"\n]*"|%?\w+(?:\.\d+)?|\s+|[-+*/<>=!&|]+|.', re.DOTALL)
_NUMBERS = [*map(str, (0, 1, -1, 2, 3, 33, 2**31, 2**63, -(2**63), 2**64, 10**30)), "9" * 5000]
_NUMBERS += ["0.5", "1e999", "1e-999", "-0.0", "0x", "007", "1_", "9**9**9", "1 << 99"]
_VALUES = ["none", "null", "true", "nan", "NaN", "inf", ".inf", "()", "[]", "{}", "(1, 2)", "[[1]]"]
_VALUES += ['""', '"a"', r'"\ud800"', r'"\0"', '{"a": []}', "f32", "bool", "*f32", "...", "1 / 0"]
_MARKS = [*"()[]{},:;=#\"'\\\t\n\r\0@%*&!|>?-.", "é", "²", "٣", "\u2028", "\ufeff", "&a ", "*a"]

_TUNED = """version: 1
name: add
source: add.tile
types: {T: [f32, f16]}
launch:
  grid: cdiv(N, BLOCK)
  constants: {BLOCK: 8}
  tune: {key: next_power_of_2(N), space: {BLOCK: [4, 16]}}
"""
_FORMULAS = ["out T[...M, B|1, const D, L = N - W + 1] = 0", "f32 = 1 / sqrt(N)", "const = 64"]
_FORMULAS += ["0 < abs(-N) ** 2 <= ceil(log2(M)) << 2 or T in (f16, bf16) and not N is none"]
_CALL_START = "i = arange(4)\nv = f32(i)\nm = v[:, None] + v[None, :]\n"
_OPERANDS = [*"ivm" * 4, *"xnf012", "x + i", "i < n", "(v, i)", "[4, 1]", "-1", "2**63", "0.5"]
_OPERANDS += ["none", "true", "nan", "()", "f16", "i64", '"a"', "[0]", "2**999", "axis=0"]
_FORMS = [f"r = {{}} {symbol} {{}}" for symbol in ("+", "//", "%", "**", "<<", "@", "<", "in")]
_FORMS += ["r = {}[{}]", "r = {}[{}:{}]", "r = {}[{}, {}]", "r, s = {}", "assert {}, {}"]
_FORMS += ["r = {}\nif {} {{ r = {} }}\nr += 1", "r = {}\nfor j in range({}) {{ r += {} }}"]
_FORMS += ["r = {}\nwhile {} {{ r = {} }}", "for j in static_range({}, 2, {}) {{ }}"]


def mutated(text, rng, words):
    """Most changes swap like for like, so that the text often gets past its grammar."""
    tokens = _TOKEN.findall(text)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        places = [place for place, token in enumerate(tokens) if token.strip()]
        if not places:
            break
        at, change = rng.choice(places), rng.random()
        alike = [tokens[place] for place in places if _sort(tokens[place]) == _sort(tokens[at])]
        if change < 0.35:
            tokens[at] = rng.choice(alike)
        elif change < 0.65:
            at = rng.choice([place for place in places if tokens[place][-1].isalnum()] or places)
            tokens[at] = rng.choice(_NUMBERS if tokens[at].isdigit() else rng.choice(words))
        elif change < 0.72:
            tokens.insert(at, rng.choice(_MARKS))
        elif change < 0.8:
            del tokens[at : at + rng.choice((1, 1, 2, 3, len(tokens)))]
        elif change < 0.85:
            tokens[at:at] = tokens[at : at + rng.randint(1, 4)] * rng.choice((1, 1, 2, 300))
        else:
            lines = "".join(tokens).splitlines(keepends=True)
            line = rng.choice(lines)
            if rng.random() < 0.7:
                lines.remove(line)
            if rng.random() < 0.6:
                lines.insert(rng.randint(0, len(lines)), line)
            tokens = _TOKEN.findall("".join(lines))
    return "".join(tokens)


def _sort(token):
    first = token[0]
    return first.isdigit(), first.isalpha(), first.isupper(), first in '%"' and first


class Corpus:
    """A copy of the library in `folder`. Without `names`, all of its ops are compiled to IR."""

    def __init__(self, folder, names=None):
        self.folder = shutil.copytree(LIBRARY, folder / "specs")
        self._names = names or sorted(path.stem for path in LIBRARY.glob("*.yaml"))
        self._originals = {}

    def originals(self, kind):
        if kind not in self._originals:
            texts = list(getattr(self, f"_{kind}_texts")())
            words = sorted({word for text in texts for word in re.findall(r"[^\W\d]\w*", text)})
            self._originals[kind] = texts, (words, words, _NUMBERS, _VALUES)
        return self._originals[kind]

    def mutant(self, kind, seed):
        rng, (texts, words) = random.Random(seed), self.originals(kind)
        text = rng.choice(texts)
        return text if kind == "call" and seed % 2 else mutated(text, rng, words)

    def is_accepted(self, kind, text):
        try:
            findings = list(getattr(self, f"_read_{kind}")(text) or ())
        except TileryError as error:
            findings = [error.diagnostic]
        for found in findings:
            assert found.code in str(found), "a finding must be printable"
        return not findings

    def _write(self, path, text):
        (self.folder / path).write_bytes(text.encode())
        return self.folder / path

    def _tile_texts(self):
        texts = (path.read_text() for path in sorted(LIBRARY.glob("*.tile")))
        return [re.sub(r"(?m)^\s*#.*\n", "", text) for text in texts]

    def _read_tile(self, text):
        format_source(source_from_text("mutant.tile", text))
        for kernel in load_tile_file(self._write("mutant.tile", text)).kernels.values():
            yield from compile_kernel(kernel, ["interpreter"])

    def _call_texts(self):
        """Each built-in function and operator, on operands of every sort."""
        rng = random.Random(0)
        functions = [name for name, value in sorted(tile_names().items()) if callable(value)]
        for name in functions * 40:
            operands = rng.choices(_OPERANDS, k=rng.choice((1, 1, 2, 2, 3, 4)))
            yield f"r = {name}({', '.join(operands)})"
        for form in _FORMS * 100:
            yield form.format(*rng.choices(_OPERANDS, k=3))

    def _read_call(self, text):
        function = lowered(f"{_CALL_START}{text}", "fn f(a, b) { return a + b }")
        verify(function)
        optimize(function)

    def _spec_texts(self):
        texts = ((LIBRARY / f"{name}.yaml").read_text() for name in self._names)
        return [_TUNED, *(re.sub(r"(?m)^(doc:|backward:|\s*#).*\n", "", t) for t in texts)]

    def _read_spec(self, text):
        spec = load_spec(path := self._write("mutant.yaml", text))
        fitted(spec, "cuda:sm_90")
        return [*spec_lints(spec, path), *compile_spec(spec, ["interpreter"])]

    def _expression_texts(self):
        values = (re.findall(r"(?m)^ +(?:- |\w+: )(.*[(\[].*)", t) for t in self._spec_texts())
        return [*_FORMULAS * 5, *(text for found in values for text in found)]

    def _read_expression(self, text):
        span = Span(Source("mutant.yaml", text), 1, 1)
        with suppress(TileryError):
            Signature([parse_parameter("x", text, span)])
            return
        formula = parse_expression(text, span)
        formula.evaluate({name: len(name) - 1 or 48 for name in formula.names})

    def _compilations(self, target):
        for name in self._names:
            spec = load_spec(LIBRARY / f"{name}.yaml")
            sample = Sample(spec, "cpu", {}, spec.test.cases[-1])
            variants = {step.kernel: Variants(step.kernel) for step in spec.steps}
            yield plan_sample(spec, sample, variants, target)[0].launches[0].variant().compilation

    def _ir_texts(self):
        texts = (each.text("tile") for each in self._compilations("interpreter"))
        return [re.sub(r"(?m)(?<=\d) @[^({\n]*$", "", text) for text in texts]

    def _read_ir(self, text):
        function = parse_function(Source("mutant.ir", text))
        printed = print_function(function)
        assert print_function(parse_function(Source("mutant.ir", printed))) == printed
        optimize(function)

    def _tuning_texts(self):
        key = {"next_power_of_2(N)": 8}
        types = ({"T": "f32"}, {"T": "f16"})
        return [tuning_text(Winner(0, each, key, {"BLOCK": "4"}, {"N": 5}) for each in types)]

    def _read_tuning(self, text):
        path, x = self._write("tuned.yaml", _TUNED), np.ones(5, np.float32)
        self._write(tuning_path(path, model_of("interpreter")), text)
        with tilery.target("interpreter"):
            assert tilery.load(path)(x, x).tolist() == [2] * 5

    def _ptx_texts(self):
        texts = (str(each.text("ptx")) for each in self._compilations("sim:sm_90"))
        return [re.sub(r"(?m)^\s*(// [^t]|\.b8 ).*\n", "", t) for t in texts if len(t) < 60_000]

    def _read_ptx(self, text):
        SimulatedExecutable(text)
