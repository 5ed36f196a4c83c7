"""The compilation cache's storage: a bounded directory that processes share without a lock."""

import os
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

import jax

from acojax.backend.compat import replace_file_cache
from acojax.backend.devices import is_single_thread_device

_SUFFIX = ".acojax"  # JAX's own entries, in a directory that the user shares, have another format.
_DEFAULT_MAX_BYTES = 2**29
_FRACTION_AFTER_EVICTION = 0.9
_CHECKSUM_BYTES = 4
_JAX_MIN_COMPILE_SECONDS = 1.0  # The default, under which most of our programs would not be kept.
_is_enabled = False


def enable_compilation_cache() -> None:
    """Keep compiled programs on disk between processes. Importing acojax does not do this.

    The directory is JAX's `jax_compilation_cache_dir` if that is set, and otherwise
    `$XDG_CACHE_HOME/acojax` or `~/.cache/acojax`. The least recently used entries are evicted
    beyond `jax_compilation_cache_max_size` bytes, by default 512 MiB.
    """
    global _is_enabled
    if jax.config.values["jax_compilation_cache_dir"] is None:
        directory = _get_default_directory()
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
        if not os.access(directory, os.W_OK):  # A read-only home only makes each start slower.
            return
        jax.config.update("jax_compilation_cache_dir", str(directory))
    if jax.config.values["jax_persistent_cache_min_compile_time_secs"] == _JAX_MIN_COMPILE_SECONDS:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    replace_file_cache(_JaxCache)
    _is_enabled = True


def get_file_cache() -> "FileCache | None":
    """Return the storage, or None if the cache is disabled or at a URL."""
    path = _is_enabled and jax.config.jax_compilation_cache_dir
    if not path or "://" in str(path) or not jax.config.jax_enable_compilation_cache:
        return None
    return _open_cache(str(path))


class FileCache:
    """Byte strings by key, for any number of processes without a lock.

    JAX's own storage writes an entry in place, has no checksum and never replaces an entry, so a
    full disk or a killed process damages it permanently. Here an entry is one file with a CRC-32
    and the value. An unreadable or damaged entry is a miss, which the next `put` repairs.
    """

    def __init__(self, directory: Path, max_bytes: int, pattern: str = f"*{_SUFFIX}") -> None:
        """Files that match `pattern` count towards `max_bytes`, and may be evicted."""
        self.directory, self._max_bytes, self._pattern = directory, max_bytes, pattern

    def get(self, key: str) -> bytes | None:
        path = self.directory / (key + _SUFFIX)
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        checksum, value = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum != _compute_checksum(key, value):
            return None
        with suppress(OSError):
            os.utime(path)  # Eviction follows the modification time.
        return value

    def put(self, key: str, value: bytes) -> None:
        entry = _compute_checksum(key, value) + value
        if len(entry) > self._max_bytes:
            return
        # It has the entries' suffix, so that one left by a killed process is evicted too.
        temporary_path = self.directory / f"{uuid.uuid4().hex}.tmp{_SUFFIX}"
        with suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
            self._evict_entries(len(entry))
            try:
                temporary_path.write_bytes(entry)
                temporary_path.replace(self.directory / (key + _SUFFIX))
            finally:
                temporary_path.unlink(missing_ok=True)

    def _evict_entries(self, required_bytes: int) -> None:
        files = []
        for path in self.directory.glob(self._pattern):
            with suppress(OSError):  # Another process may have evicted it.
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        used_bytes = sum(size for _, size, _ in files)
        if used_bytes + required_bytes > self._max_bytes:
            for _, size, path in sorted(files):
                if used_bytes + required_bytes <= self._max_bytes * _FRACTION_AFTER_EVICTION:
                    break
                with suppress(OSError):
                    path.unlink()
                used_bytes -= size


class _JaxCache:
    """JAX's `CacheInterface`. Its keys omit the client, on which XLA's fusion depends."""

    def __init__(self, path: str) -> None:
        self._path, self._cache = Path(path), _open_cache(path)

    def get(self, key: str) -> bytes | None:
        return self._cache.get(self._add_client(key))

    def put(self, key: str, value: bytes) -> None:
        self._cache.put(self._add_client(key), value)

    def _add_client(self, key: str) -> str:
        return key + "-one-core" * is_single_thread_device(jax.default_device.value)


def _get_default_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "acojax"


def _compute_checksum(key: str, value: bytes) -> bytes:
    """Include `key`, so that a file of zeros, or one with another key's value, is invalid."""
    return zlib.crc32(value, zlib.crc32(key.encode())).to_bytes(_CHECKSUM_BYTES)


def _open_cache(path: str) -> FileCache:
    max_bytes = jax.config.values["jax_compilation_cache_max_size"]
    max_bytes = _DEFAULT_MAX_BYTES if max_bytes < 0 else max_bytes
    if Path(path) == _get_default_directory():  # It may also hold entries in JAX's format.
        return FileCache(Path(path), max_bytes, "*")
    return FileCache(Path(path), max_bytes)
