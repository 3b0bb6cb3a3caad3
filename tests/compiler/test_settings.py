import pytest

from support.specs import refused
from tilery_compiler.settings import flag


@pytest.mark.parametrize("name", ["TILERY_X", "TRITON_X"])
@pytest.mark.parametrize("default", [False, True])
def test_a_flag_takes_the_usual_words(monkeypatch, name, default):
    assert flag(name, default) is default
    for words, expected in (("1 true TRUE on Yes y", True), ("0 False off NO n", False)):
        for word in words.split():
            monkeypatch.setenv(name, word)
            assert flag(name, default) is expected


def test_another_word_is_off_for_triton_and_a_mistake_for_us(monkeypatch):
    for name in ("TILERY_X", "TRITON_X"):
        monkeypatch.setenv(name, "treu")
    assert not flag("TRITON_X", True)
    with refused("bad-setting", "TILERY_X", "'treu'"):
        flag("TILERY_X")
