"""Reads PTX text. Whatever it does not know is an error; nothing is passed over but debug data."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

import numpy as np

from tilery_compiler.diagnostics import CompileError, Source, Span
from tilery_compiler.targets.nvidia.simulator.faults import BadPtx
from tilery_compiler.targets.nvidia.simulator.syntax import (
    TYPES,
    AddressOperand,
    Declaration,
    EntryPoint,
    Instruction,
    Location,
    Module,
    NameScope,
    Operand,
    PtxType,
    VectorOperand,
)

_NAME = r"[A-Za-z_$%][\w$]*"
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_MOST_BYTES = 256 << 20
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_SPACE = re.compile(r"\s*")
_OPERAND = re.compile(r"\s*(\[[^\]]*\]|\{[^}]*\}|[^,\[\]{}]+?)\s*(?:,|\Z)")
_ADDRESS = re.compile(r"\[\s*([\w$%]+)\s*(?:\+?\s*(-?\s*\w+)\s*|,\s*\{([^}]*)\}\s*)?\]")
_VARIABLE = re.compile(
    r"(?:\.(?:visible|extern|weak)\s+)*\.(?P<space>global|const|shared|local|param)\s+"
    r"(?:\.align\s+(?P<alignment>\d+)\s+)?\.(?P<type>\w+)\s+"
    r"(?:\.ptr\s+(?:\.(?:global|const|shared)\s+)?(?:\.align\s+\d+\s+)?)?"
    rf"(?P<name>{_NAME})\s*(?:\[(?P<count>\d*)\])?\s*(?:=\s*\{{?(?P<initial>[^{{}}]*)\}}?)?"
)


def parse(text: str) -> Module:
    return _PtxParser(text).module()


def ptx_span(text: str, line: int) -> Span:
    """The whole of one line of PTX."""
    source = Source("<ptx>", text)
    content = source.line(line) or ""
    return Span(source, line, len(content) - len(content.lstrip()) + 1, len(content.strip()))


def literal(text: str, type: PtxType) -> int:
    """The bits of a number that is written `text`, as an operand of this type."""
    is_float = type.element.kind not in "biu"
    try:
        if text[:2].lower() in ("0f", "0d"):
            size = 4 if text[1] in "fF" else 8
            if size == type.size or not is_float:
                return int(text[2:], 16) % (1 << 8 * type.size)
            number = float(np.frombuffer(bytes.fromhex(text[2:]), f">f{size}")[0])
        elif is_float:
            number = float(text)
        else:
            whole = integer(text)
            return int(whole != 0) if type.element.kind == "b" else whole % (1 << 8 * type.size)
    except ValueError:
        raise BadPtx(f"`{text}` is not a number") from None
    return int.from_bytes(np.array(number).astype(type.element).tobytes(), "little")


def integer(text: str) -> int:
    digits = text.replace(" ", "").removesuffix("U")
    try:
        return int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0)
    except ValueError:
        raise BadPtx(f"`{text}` is not an integer") from None


def _split(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(","))


def _operand(text: str) -> Operand:
    if text[0] == "{":
        return VectorOperand(_split(text[1:-1]))
    if text[0] != "[":
        return VectorOperand(_split(text.replace("|", ","))) if "|" in text else text
    if not (match := _ADDRESS.fullmatch(text)):
        raise BadPtx(f"`{text}` is not an address")
    base, offset, coordinates = match.groups()
    return AddressOperand(base, integer(offset or "0"), _split(coordinates) if coordinates else ())


def _operands(text: str) -> list[Operand]:
    operands, position = [], 0
    while position < len(text):
        if not (match := _OPERAND.match(text, position)):
            raise BadPtx(f"cannot read the operands `{text}`")
        operands.append(_operand(match[1]))
        position = match.end()
    return operands


def _variable(text: str) -> Declaration:
    match = _VARIABLE.fullmatch(text.strip())
    if not match or match["type"] not in TYPES:
        raise BadPtx(f"cannot read the declaration `{text.strip()}`")
    type = TYPES[match["type"]]
    values = _split(match["initial"]) if match["initial"] else ()
    initial = b"".join(literal(value, type).to_bytes(type.size, "little") for value in values)
    count = 1 if match["count"] is None else int(match["count"] or len(values))
    if len(values) > count:
        raise BadPtx(f"`{match['name']}` has more values than elements")
    alignment = int(match["alignment"] or type.size)
    if alignment.bit_count() != 1:
        raise BadPtx(f"the alignment of `{match['name']}` is not a power of two")
    if max(alignment, count * type.size) > _MOST_BYTES:
        raise BadPtx(f"`{match['name']}` takes more than {_MOST_BYTES >> 20} MiB")
    return Declaration(match["name"], match["space"], count * type.size, alignment, initial)


class _PtxParser:
    def __init__(self, text: str) -> None:
        self._module = Module(text)
        self._text = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
        self._line = 1
        self._entry = EntryPoint("", [])
        self._scope: NameScope | None = None
        self._location: Location | None = None

    def module(self) -> Module:
        text, position, counted = self._text, 0, 0
        try:
            while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
                self._line += text.count("\n", counted, position)
                counted, position = position, self._statement(position)
            if self._scope:
                raise BadPtx("a `}` is missing")
            if not (self._module.version and self._module.target):
                raise BadPtx("`.version` or `.target` is missing")
        except (BadPtx, ValueError) as error:  # Python refuses numbers of very many digits.
            span = ptx_span(self._module.text, self._line)
            raise CompileError("ptx-syntax", str(error), span) from None
        return self._module

    def _statement(self, position: int) -> int:
        for pattern, action in _IN_BODY if self._scope else _AT_TOP:
            if match := pattern.match(self._text, position):
                action(self, *match.groups())
                return match.end()
        raise BadPtx("this is not a statement that the simulator knows")

    def _ignore(self) -> None:
        pass

    def _version(self, major: str, minor: str) -> None:
        self._module.version = int(major), int(minor)

    def _target(self, name: str) -> None:
        self._module.target = name

    def _file(self, number: str, name: str) -> None:
        self._module.files[int(number)] = name[1:-1]

    def _declare(self, text: str) -> None:
        (self._entry if self._scope else self._module).variables.append(_variable(text))

    def _begin_entry(self, name: str, parameters: str, directives: str) -> None:
        declared = [_variable(text) for text in _split(parameters) if text]
        self._entry = self._module.entries[name] = EntryPoint(name, declared)
        for directive, numbers in re.findall(r"\.(\w+)([\d\s,]*)", directives):
            sizes = [int(size) for size in re.findall(r"\d+", numbers)]
            if directive == "reqntid":
                self._entry.required_threads = math.prod(sizes)
            elif directive == "maxntid":
                self._entry.most_threads = math.prod(sizes)
            elif directive == "reqnctapercluster" and sizes and math.prod(sizes) == sizes[0]:
                self._entry.required_cluster = sizes[0]
            elif directive == "maxnreg" and sizes:
                self._entry.registers = sizes[0]
            elif directive not in ("minnctapersm", "explicitcluster"):
                raise BadPtx(f"the directive `.{directive}` is not simulated")
        self._location = None
        self._open()

    def _open(self) -> None:
        self._scope = NameScope(self._scope)

    def _close(self) -> None:
        assert self._scope
        self._scope = self._scope.parent

    def _registers(self, type_name: str, names: str) -> None:
        assert self._scope
        if type_name not in TYPES:
            raise BadPtx(f"registers of the type `.{type_name}` are not simulated")
        for name in _split(names):
            if family := re.fullmatch(r"(.+)<(\d+)>", name):
                self._scope.families[family[1]] = type_name, int(family[2])
            else:
                self._scope.registers[name] = type_name

    def _locate(self, *numbers: str) -> None:
        location = Location(*map(int, numbers))
        if location.line:  # LLVM gives line 0 to code that it merged from several places.
            self._location = location

    def _label(self, name: str) -> None:
        assert self._scope
        self._scope.labels[name] = len(self._entry.instructions)

    def _instruction(self, guard: str | None, opcode: str, operands: str) -> None:
        assert self._scope
        self._entry.instructions.append(
            Instruction(
                opcode, _operands(operands.strip()), guard, self._scope, self._line, self._location
            )
        )


def _rules(
    rules: dict[str, Callable[..., None]],
) -> list[tuple[re.Pattern[str], Callable[..., None]]]:
    return [(re.compile(pattern), action) for pattern, action in rules.items()]


_DECLARATION = r"((?:\.(?:visible|extern|weak)\s+)*\.(?:global|const|shared|local)\b[^;]*);"
_AT_TOP = _rules(
    {
        r"\.version\s+(\d+)\.(\d+)": _PtxParser._version,
        r"\.target\s+(sm_\d+[af]?)(?:\s*,\s*debug)?": _PtxParser._target,
        r"\.address_size\s+64": _PtxParser._ignore,
        rf"\.file\s+(\d+)\s+({_STRING})[^\n]*": _PtxParser._file,
        r"\.section\s+\.debug_\w+\s*\{[^}]*\}": _PtxParser._ignore,
        rf"(?:\.visible\s+)?\.entry\s+({_NAME})\s*\(([^)]*)\)([^{{]*)\{{": _PtxParser._begin_entry,
        _DECLARATION: _PtxParser._declare,
    }
)
_IN_BODY = _rules(
    {
        rf"({_NAME})\s*:(?!:)": _PtxParser._label,
        r"(?:@(!?[\w$%]+)\s+)?([a-z][\w.:]*)([^;]*);": _PtxParser._instruction,
        r"\.loc\s+(\d+)\s+(\d+)\s+(\d+)[^\n]*": _PtxParser._locate,
        r"\.reg\s*\.(\w+)\s+([^;]+);": _PtxParser._registers,
        r"\{": _PtxParser._open,
        r"\}": _PtxParser._close,
        rf"\.pragma\s+{_STRING}\s*;|;": _PtxParser._ignore,
        _DECLARATION: _PtxParser._declare,
    }
)
