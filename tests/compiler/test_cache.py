import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from support.processes import in_a_new_process
from support.specs import refused
from support.systems import posix_only
from tilery_compiler.cache import Cache, code_digest, current_cache, digest

KEY, OTHER = digest("one"), digest("two")


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "new" / "cache", 2**20)


@posix_only
def test_an_entry_is_private(cache):
    assert cache.get(KEY) is None
    cache.put(KEY, b"code")
    assert cache.get(KEY) == b"code"
    (file,) = cache.folder.iterdir()
    assert not (file.stat().st_mode | cache.folder.stat().st_mode) & 0o077
    file.chmod(0o666)
    assert cache.get(KEY) is None


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:-1] + b"x"])
def test_a_damaged_entry_is_a_miss(cache, damage):
    cache.put(KEY, b"code")
    (file,) = cache.folder.iterdir()
    (cache.folder / file.name.replace(KEY, OTHER)).write_bytes(file.read_bytes())
    file.write_bytes(damage(file.read_bytes()))
    assert cache.get(KEY) is cache.get(OTHER) is None
    cache.put(KEY, b"again")
    assert cache.get(KEY) == b"again"


def test_a_folder_that_cannot_be_written_warns_once(tmp_path):
    (tmp_path / "file").touch()
    cache = Cache(tmp_path / "file" / "cache", 100)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cache.put(KEY, b""), cache.put(OTHER, b"")
    assert ["TILERY_CACHE_DIR" in str(warning.message) for warning in caught] == [True]


def test_what_was_used_longest_ago_goes_first(tmp_path):
    cache, keys = Cache(tmp_path, 4000), [digest(str(number)) for number in range(4)]
    (tmp_path / "notes.txt").write_bytes(bytes(5000))
    for age, key in enumerate(keys[:3]):
        cache.put(key, bytes(1000))
        os.utime(tmp_path / f"{key}.entry", (age, age))
    cache.get(keys[0])
    cache.put(keys[3], bytes(1000))
    assert [cache.get(key) is not None for key in keys] == [True, False, True, True]
    cache.clear()
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_readers_see_whole_entries(cache):
    def use(number):
        cache.put(KEY, bytes([number]) * 50_000)
        return set(cache.get(KEY))

    with ThreadPoolExecutor(4) as pool:
        assert {len(values) for values in pool.map(use, range(100))} == {1}


def share(folder, number):
    warnings.simplefilter("error")
    cache = Cache(Path(folder), 2**20)
    for _ in range(100):
        cache.put(KEY, bytes([number]) * 50_000)
        assert len(set(cache.get(KEY))) == 1


def test_processes_share_a_folder(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        assert not any(pool.map(partial(in_a_new_process, share, str(tmp_path)), range(3)))
    assert os.listdir(tmp_path) == [f"{KEY}.entry"]


def test_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TILERY_CACHE_DIR")
    monkeypatch.setenv("TILERY_CACHE_MB", "0")
    assert current_cache().folder == tmp_path / "tilery"
    current_cache().put(KEY, b"code")
    assert not os.listdir(tmp_path)
    monkeypatch.setenv("TILERY_CACHE_MB", "1 GB")
    with refused("bad-setting", "TILERY_CACHE_MB"):
        current_cache()


def test_keys_tell_code_and_parts_apart(tmp_path):
    assert digest("ab", "c") != digest("a", "bc")
    for name in "ab":
        (tmp_path / name / "inner").mkdir(parents=True)
        (tmp_path / name / "inner" / "pass.py").write_text(name)
    assert code_digest(tmp_path / "a") != code_digest(tmp_path / "b")
