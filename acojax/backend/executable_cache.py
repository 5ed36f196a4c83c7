"""Whole executables on disk, under keys that need no tracing.

A key covers all that decides an executable: acojax's source, the libraries' versions, JAX's
settings, the processor, and the arguments' structure and types. A user's function counts by the
digest of its snapshot. Any other user-defined code, such as a class, may read anything, so its
programs have no key: they are traced, and then found in JAX's cache by their lowered code.
"""

import dataclasses
import hashlib
import io
import os
import pickle
import sys
import zlib
from contextlib import suppress
from functools import partial
from types import FunctionType, NoneType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial, PyTreeDef

from acojax.backend.compat import describe_compiler, load_executable, serialise_executable
from acojax.backend.devices import count_cpu_cores, is_single_thread_device
from acojax.backend.file_cache import FileCache
from acojax.backend.snapshot import TracedCode
from acojax.sources import get_source_digest

_LITERAL_TYPES = NoneType, bool, int, float, str, bytes
_IRRELEVANT_SETTINGS = "jax_compilation_cache", "jax_persistent_cache", "jax_log", "jax_default_dev"
_COMPRESSION_LEVEL = 1


class CacheEntry(NamedTuple):
    """The key of one executable in `cache`.

    Attributes:
        snapshots: The users' functions in its arguments. The structure of its results may contain
            them, and is stored with their indices instead.
    """

    cache: FileCache
    key: str
    device: Any
    snapshots: list[TracedCode]

    def load(self, args: tuple[Any, ...]) -> Any:
        """Return the executable that takes `args`, or None if it is missing or cannot be loaded."""
        if (stored := self.cache.get(self.key)) is None:
            return None
        with suppress(Exception):  # Compiling again repairs the entry.
            unpickler = pickle.Unpickler(io.BytesIO(zlib.decompress(stored)))
            unpickler.persistent_load = self.snapshots.__getitem__  # type: ignore[method-assign]
            serialised, result_structure = unpickler.load()
            return load_executable(serialised, result_structure, args, self.device)
        return None

    def store(self, compiled: Any) -> None:
        snapshots = self.snapshots

        class Pickler(pickle.Pickler):
            def persistent_id(self, node: Any) -> int | None:
                return snapshots.index(node) if isinstance(node, TracedCode) else None

        with suppress(Exception):  # What cannot be serialised is only compiled in each process.
            Pickler(stream := io.BytesIO()).dump(serialise_executable(compiled))
            if get_source_digest():  # Tracing may have imported a module that was just edited.
                self.cache.put(self.key, zlib.compress(stream.getvalue(), _COMPRESSION_LEVEL))


def find_entry(cache: FileCache, device: Any, signature: Any) -> CacheEntry | None:
    """Return the entry for the program with `signature`, or None if it cannot have a key."""
    snapshots: list[TracedCode] = []
    try:
        description = _describe_value(signature, snapshots)
    except _UnknownCodeError:
        return None
    if (source_digest := get_source_digest()) is None:
        return None
    text = repr([description, source_digest, _describe_environment(device)])
    return CacheEntry(cache, hashlib.sha256(text.encode()).hexdigest(), device, snapshots)


class _UnknownCodeError(Exception):
    """A static value is neither plain data nor covered by the digest of acojax's source."""


def _describe_environment(device: Any) -> list[Any]:
    settings = jax.config.values
    return [
        [sys.version, jax.__version__, np.__version__],
        [jax.default_backend(), describe_compiler(device), device.id, os.environ.get("XLA_FLAGS")],
        0 if is_single_thread_device(device) else [count_cpu_cores(), os.environ.get("PJRT_NPROC")],
        [(x, settings[x]) for x in sorted(settings) if not x.startswith(_IRRELEVANT_SETTINGS)],
    ]


def _describe_value(value: Any, snapshots: list[TracedCode]) -> Any:
    """Return nested lists of strings that are equal in any process only for an equal `value`."""
    if type(value) in _LITERAL_TYPES or isinstance(value, np.generic | np.dtype):
        return repr(value)
    if isinstance(value, type | FunctionType) or hasattr(value, "__wrapped__"):
        return _get_qualified_name(value)
    if isinstance(value, TracedCode):
        if not value.is_self_contained:
            raise _UnknownCodeError
        snapshots.append(value)
        return f"{value.digest} {value.derivative_digest} {value.is_64_bit}"
    return [_describe_value(part, snapshots) for part in _get_parts(value)]


def _get_parts(value: Any) -> list[Any]:
    if isinstance(value, PyTreeDef):
        return [value.node_data(), *value.children()]
    if isinstance(value, tuple | list):
        return [type(value), *value]
    if isinstance(value, dict):
        return [type(value), *value.items()]
    if isinstance(value, partial):
        return ["partial", value.func, value.args, value.keywords]
    if dataclasses.is_dataclass(value):
        return [type(value), vars(value)]
    raise _UnknownCodeError


def _get_qualified_name(definition: Any) -> str:
    """Name a top-level class or function of acojax, or a container or scalar type."""
    module, name = definition.__module__ or "", getattr(definition, "__qualname__", "")
    exported = getattr(sys.modules[module], name, None) if module.startswith("acojax.") else None
    is_own = definition in (exported, getattr(exported, "function", None))  # Also in a `Program`.
    is_basic = isinstance(definition, type) and module in ("builtins", "numpy")
    if not (is_own or is_basic or definition is Partial):
        raise _UnknownCodeError
    return f"{module}.{name}"
