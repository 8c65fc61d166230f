"""The entries of the kernel cache. `test_processes.py` tests it with real kernels."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuclust_kernels.runtime import cache
from gpuclust_kernels.runtime.cache import make_entry_name, prune_entries, read_entry, write_entry

POSIX = pytest.mark.skipif(os.name != "posix", reason="needs owners and modes")
NAME, PAYLOAD = make_entry_name("key", "nbc"), b"machine code"
DAY_SECONDS = 24 * 3600


@pytest.fixture
def directory(tmp_path):
    write_entry(path := tmp_path / "cache", NAME, PAYLOAD)
    assert read_entry(path, NAME) == PAYLOAD
    return path


def set_age(path, days):
    os.utime(path, (timestamp := time.time() - days * DAY_SECONDS, timestamp))


def test_any_damaged_byte_or_truncation_is_a_miss(directory):
    content = (directory / NAME).read_bytes()
    for index, byte in enumerate(content):
        for damaged in (content[:index], content[:index] + bytes([byte ^ 1]) + content[index + 1 :]):
            (directory / NAME).write_bytes(damaged)
            assert read_entry(directory, NAME) is None


def test_an_entry_under_another_name_is_a_miss(directory):
    (directory / NAME).rename(directory / (other_name := make_entry_name("other key", "nbc")))
    assert read_entry(directory, other_name) is None


@POSIX
@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_directory_that_others_can_write_is_not_used(directory, mode):
    directory.chmod(mode)
    assert read_entry(directory, NAME) is None
    with pytest.warns(UserWarning, match="writable by others"):
        write_entry(directory, make_entry_name("other key", "cuda"), PAYLOAD)
    assert [path.name for path in directory.iterdir()] == [NAME]


@POSIX
def test_another_users_directory_is_not_used(directory, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: directory.stat().st_uid + 1)
    assert read_entry(directory, NAME) is None
    with pytest.warns(UserWarning, match="another user"):
        write_entry(directory, NAME, PAYLOAD)


@POSIX
def test_a_file_that_others_can_write_is_replaced_by_a_private_one_under_any_umask(directory, tmp_path):
    (directory / NAME).chmod(0o666)
    assert read_entry(directory, NAME) is None
    umask = os.umask(0)
    try:
        for path in (directory, tmp_path / "new"):
            write_entry(path, NAME, PAYLOAD)
            assert read_entry(path, NAME) == PAYLOAD
    finally:
        os.umask(umask)


def test_the_first_write_prunes_unused_entries_and_nothing_else(tmp_path):
    (tmp_path / "version 0.1").mkdir()
    stale_names = [NAME, f"{NAME}.abc_1.tmp", f"version 0.1/{NAME}", make_entry_name("key", "cuda")]
    kept_ages = {"notes.nbc": 31, make_entry_name("recent", "nbc"): 29}
    for name, days in (dict.fromkeys(stale_names, 31) | kept_ages).items():
        (tmp_path / name).touch()
        set_age(tmp_path / name, days)
    write_entry(tmp_path, new_name := make_entry_name("new", "nbc"), PAYLOAD)
    assert {path.name for path in tmp_path.iterdir()} == {*kept_ages, new_name}


def test_a_full_cache_keeps_the_most_recently_read_entries(tmp_path, monkeypatch):
    names = [make_entry_name(str(days), "cuda") for days in range(1, 6)]
    for days, name in enumerate(names, 1):
        write_entry(tmp_path, name, PAYLOAD)
        set_age(tmp_path / name, days)
    read_entry(tmp_path, names[-1])
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 2 * (tmp_path / names[0]).stat().st_size)
    prune_entries(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {names[0], names[-1]}


def test_concurrent_writers_readers_and_pruners_see_whole_entries_or_none(directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 0)

    def access(index):
        write_entry(directory, NAME, PAYLOAD * 1000)
        if index % 3 == 0:
            prune_entries(directory)
        return read_entry(directory, NAME)

    (directory / NAME).unlink()
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(access, range(300))) - {None} == {PAYLOAD * 1000}
