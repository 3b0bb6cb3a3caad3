import os
import random
import re
from pathlib import Path

import pytest

from support.systems import LINKS, posix_only
from tilery.frontend import parsing
from tilery.frontend.formatting import format_source
from tilery.specfile.library import library_specs
from tilery_compiler.diagnostics import Source

LIBRARY = sorted(library_specs()["add"].parent.glob("*.tile"))
MESSY = """

#first
import   "a.tile"
kernel k (x:T [ ... M,const D ],b :T[ M | 1 ]=none,p: * f32,
  out y:T[M,L=D-1] , const B=2)   # head
{


\tv=x[ i,j , mask = m ]else - inf#why
  if v>0{ return }
  else if not v{}
  else {v-=1.e3*-w[: ,None] . to( f32 )**2+a ** 2}
      assert v>0
 axis  i<N,j in range (0,-1)
 axis=axis (axis=1)
}
fn f(a,b=1){return a , (b ,)}"""
TIDY = """#first
import "a.tile"
kernel k(x: T[...M, const D], b: T[M|1] = none, p: *f32,
    out y: T[M, L = D - 1], const B = 2)  # head
{
    v = x[i, j, mask=m] else -inf  #why
    if v > 0 {
        return
    } else if not v {} else {
        v -= 1.e3 * -w[:, None].to(f32) ** 2 + a**2
    }
    assert v>0
    axis i < N, j in range(0, -1)
    axis = axis(axis=1)
}

fn f(a, b = 1) {
    return a, (b,)
}
"""


def formatted(text):
    return format_source(Source("k.tile", text))


def test_style():
    assert formatted(MESSY) == TIDY
    assert formatted(TIDY) == TIDY


@pytest.mark.parametrize(("text", "tidy"), [("", ""), ("\n\n", ""), (" # é中 ", "# é中\n")])
def test_files_without_code(text, tidy):
    assert formatted(text) == tidy


def test_any_spacing_of_the_library_gives_one_text_and_keeps_its_comments():
    rng = random.Random(0)
    for path in LIBRARY[::3]:
        text = formatted(path.read_text(encoding="utf-8"))
        spread = commented = text
        for token in reversed(list(parsing.tokens(text))):
            if "assert" not in text.splitlines()[token.line - 1]:
                at = token.start_pos
                spread = spread[:at] + rng.choice(["", " ", "\t  "]) + spread[at:]
        assert formatted(spread) == text
        commented = "".join(f"{line} # {n}\n" for n, line in enumerate(text.splitlines()))
        once = formatted(commented)
        assert [line.split()[-1] for line in once.splitlines() if line] == [
            str(n) for n in range(text.count("\n"))
        ]
        assert formatted(once) == once


def test_the_ir_stays_the_same(command):
    Path("k.tile").write_text("kernel k(x:f32[N],out y:f32[]){assert N>1\ny[]=-x[0]**2- -1}")
    before = command("compile k.tile --emit optimized")
    assert "formatted k.tile" in command("fmt .")
    after = command("compile k.tile --emit optimized")
    places = r" @\d+:\d+:\d+\S*"
    assert before != after
    assert re.sub(places, "", before) == re.sub(places, "", after)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_keeps_its_encoding_line_ends_and_mode(command, encoding, mark):
    (path := Path("k.tile")).write_text(mark + MESSY, encoding, newline="\r\n")
    path.chmod(0o640)
    before, mode = path.read_bytes(), path.stat().st_mode
    assert "would format k.tile" in command("fmt --check .", 1)
    assert path.read_bytes() == before
    command("fmt k.tile")
    assert path.read_bytes() == (mark + TIDY).replace("\n", "\r\n").encode(encoding)
    assert path.stat().st_mode == mode
    command("fmt --check .")


@pytest.mark.parametrize("link", LINKS)
def test_a_file_keeps_its_links(command, link):
    Path("k.tile").write_text(MESSY)
    link("k.tile", "other.tile")
    command("fmt other.tile")
    assert Path("k.tile").read_text() == TIDY and Path("k.tile").samefile("other.tile")
    assert sorted(os.listdir()) == ["k.tile", "other.tile"]


@posix_only
@pytest.mark.parametrize("may_chown", [True, False])
def test_a_file_keeps_its_owner(command, monkeypatch, may_chown):
    def refuse(*_):
        raise PermissionError

    (path := Path("k.tile")).write_text(MESSY)
    if os.geteuid() == 0:
        os.chown(path, 1234, 4321)
    os.utime(path, (0, 0))
    before = path.stat()
    if not may_chown:
        monkeypatch.setattr(os, "chown", refuse)
    command("fmt k.tile")
    after = path.stat()
    assert (after.st_uid, after.st_gid) == (before.st_uid, before.st_gid)
    assert path.read_text() == TIDY and after.st_mtime > 0
    assert (after.st_ino == before.st_ino) != may_chown


def test_a_read_only_file_is_left_alone(command, monkeypatch):
    (path := Path("k.tile")).write_text(MESSY)
    monkeypatch.setattr(os, "access", lambda _, mode: mode != os.W_OK)  # Root may write any file.
    assert "permission denied" in command("fmt k.tile", 1)
    assert path.read_text() == MESSY


def test_a_broken_file_is_left_alone_and_the_rest_are_formatted(command):
    Path("a.tile").write_text("kernel k( {")
    Path("b.tile").write_text(MESSY)
    assert "a.tile:1:" in command("fmt .", 1)
    assert (Path("a.tile").read_text(), Path("b.tile").read_text()) == ("kernel k( {", TIDY)
