"""Makes a failing case small: its settings, its statements and expressions, and its sizes."""

import re
from dataclasses import replace

_GROUP_START = re.compile(r"[\w.]*[(\[]")


def shrink(case, still_fails):
    """A smaller kernel may round where the first did not, so read what the fault then says."""
    while True:
        before = case
        for simpler in (_settings, _statements, _sizes, _expressions, _arrays):
            place = 0
            while place < len(candidates := list(simpler(case))):
                if still_fails(candidates[place]):
                    case = candidates[place]
                else:
                    place += 1
        if case == before:
            return case


def _settings(case):
    if case.loops:
        yield replace(case, loops="")
    if case.is_eager:
        yield replace(case, is_eager=False)
    if case.threads > 1:
        yield replace(case, threads=1)
    for axis in case.tiles:
        yield replace(case, tiles={name: n for name, n in case.tiles.items() if name != axis})
    for name, array in case.arrays.items():
        for plainer in replace(array, layout="plain"), replace(array, poison=()):
            if plainer != array:
                yield replace(case, arrays={**case.arrays, name: plainer})


def _sizes(case):
    for name, size in case.sizes.items():
        for smaller in sorted({1, size // 8, size // 2, size - 1}):
            if 0 < smaller < size and (size < 40 or smaller < size - 1):
                yield replace(case, sizes={**case.sizes, name: smaller})


def _with_source(case, source):
    """The loops no longer say the same."""
    return replace(case, source=source, loops="")


def _statements(case):
    """Each line, block or helper is dropped."""
    lines = case.source.splitlines(keepends=True)
    for first, line in enumerate(lines):
        last, indent = first, line[: len(line) - len(line.lstrip())]
        if line.endswith("{\n"):
            last = lines.index(indent + "}\n", first)
        if not line.lstrip().startswith(("kernel", "axis", "}")):
            yield _with_source(case, "".join(lines[:first] + lines[last + 1 :]))


def _groups(text, start, stop):
    """The outermost calls, reads and brackets."""
    while found := _GROUP_START.search(text, start, stop):
        depth, start = 1, found.end()
        while depth:
            depth += (text[start] in "([") - (text[start] in ")]")
            start += 1
        yield found.start(), found.end(), start


def _expressions(case):
    """Each gives way to one of its parts, or to 1."""
    text = case.source
    pending = list(_groups(text, text.index("\n", text.index("    axis ")), len(text)))
    for start, inside, stop in pending:
        pending += (parts := list(_groups(text, inside, stop - 1)))
        for part in ["1", *(text[a:b] for a, _, b in parts)]:
            yield _with_source(case, text[:start] + part + text[stop:])


def _arrays(case):
    for name in case.arrays:
        if len(re.findall(rf"\b{name}\b", case.source)) == 1:
            source = re.sub(rf", (\w+ )?{name}: \w+\[[^]]*\]( = \w+)?", "", case.source)
            arrays = {other: x for other, x in case.arrays.items() if other != name}
            yield replace(_with_source(case, source), arrays=arrays)
