"""The persistent compilation cache: its location, repair, atomic writes and eviction."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from jax._src import compilation_cache

import acojax
from acojax.backend.file_cache import FileCache

pytestmark = pytest.mark.filterwarnings("error")

SETTINGS = [
    "jax_compilation_cache_dir",
    "jax_compilation_cache_max_size",
    "jax_persistent_cache_min_compile_time_secs",
]


@pytest.fixture
def default_directory(tmp_path, monkeypatch):
    """Restore JAX's settings and storage after the test."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compilation_cache, "get_file_cache", compilation_cache.get_file_cache)
    original = {name: jax.config.values[name] for name in SETTINGS}
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path / "acojax"
    for name, value in original.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def is_cache_hit(factor=3):
    """Compile and check a new function object, which JAX's caches in memory do not know."""
    events = []

    def record_event(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(record_event)
    try:
        assert jax.jit(lambda x: x * factor)(np.int32(2)) == np.int32(2 * factor)
    finally:
        jax.monitoring.unregister_event_listener(record_event)
    return "/jax/compilation_cache/cache_hits" in events


def get_total_bytes(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry[: len(entry) // 2],
        lambda entry: b"",
        lambda entry: bytes(4),
        lambda entry: entry[:-9] + bytes([entry[-9] ^ 1]) + entry[-8:],
    ],
    ids=["truncated", "empty", "zeros", "flipped bit"],
)
def test_a_damaged_entry_is_repaired_without_a_warning(default_directory, damage):
    acojax.enable_compilation_cache()
    assert [is_cache_hit(), is_cache_hit()] == [False, True]
    for path in default_directory.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert [is_cache_hit(), is_cache_hit()] == [False, True]


def test_a_configured_directory_and_size_are_respected(default_directory, tmp_path):
    directory = tmp_path / "configured"
    directory.mkdir()
    (directory / "other-cache").write_bytes(bytes(50_000))
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_compilation_cache_max_size", 10_000)
    acojax.enable_compilation_cache()
    assert not any(is_cache_hit(factor) for factor in range(10, 22))
    assert [is_cache_hit(21), is_cache_hit(10)] == [True, False]
    assert 50_000 < get_total_bytes(directory) <= 60_000
    assert not default_directory.exists()


def test_entries_in_jax_format_are_evicted_from_the_default_directory(default_directory):
    default_directory.mkdir()
    (default_directory / "old-cache").write_bytes(bytes(50_000))
    jax.config.update("jax_compilation_cache_max_size", 40_000)
    acojax.enable_compilation_cache()
    assert [is_cache_hit(), is_cache_hit()] == [False, True]
    assert get_total_bytes(default_directory) <= 40_000


def test_eviction_removes_the_least_recently_used_entry(tmp_path):
    cache = FileCache(tmp_path, 3600)
    for index, key in enumerate("abc"):
        cache.put(key, bytes(1000))
        os.utime(tmp_path / f"{key}.acojax", (index, index))
    cache.get("a")
    cache.put("d", bytes(1000))
    cache.put("too large", bytes(4000))
    assert [key for key in [*"abcd", "too large"] if cache.get(key)] == ["a", "c", "d"]


def test_a_write_to_a_full_disk_keeps_the_old_entry_and_leaves_no_file(tmp_path, monkeypatch):
    cache, write_bytes = FileCache(tmp_path, 10_000), Path.write_bytes
    cache.put("key", b"old")

    def write_partially(path, data):
        write_bytes(path, data[:5])
        assert cache.get("key") == b"old"  # What a process that exits here leaves.
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_partially)
    cache.put("key", b"new value")
    assert [path.name for path in tmp_path.iterdir()] == ["key.acojax"]
    assert cache.get("key") == b"old"


def test_concurrent_writers_and_evictions_never_yield_a_wrong_value(tmp_path):
    def count_hits(seed):
        cache, hit_count = FileCache(tmp_path, 50_000), 0
        for number in np.random.default_rng(seed).integers(10, size=200).tolist():
            expected = bytes([number]) * 10_000
            if (value := cache.get(str(number))) is None:
                cache.put(str(number), expected)
            assert value in (None, expected)
            hit_count += value is not None
        return hit_count

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(count_hits, range(4))) > 0
    FileCache(tmp_path, 50_000).put("last", b"")
    assert get_total_bytes(tmp_path) <= 50_000
