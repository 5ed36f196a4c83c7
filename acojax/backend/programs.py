"""`Program`: the outermost `jax.jit` of an entry point, which a warm process does not trace."""

import threading
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import jax

from acojax.backend.compat import (
    can_store_executables,
    disable_jax_cache,
    get_trace_context,
    is_traced,
    is_tracing,
)
from acojax.backend.executable_cache import CacheEntry, find_entry
from acojax.backend.file_cache import get_file_cache

TRACING_LOCK = threading.Lock()
"""Serialises tracing. It holds the GIL, so one trace at a time lets XLA start compiling sooner."""

START_OPTIONS = {"xla_backend_optimization_level": 1}
"""For initialisation, whose run time does not amortise more optimisation."""

# Leave `xla_cpu_copy_insertion_use_region_analysis` off: it has miscompiled the active set.
_LOOP_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_backend_optimization_level": 2,  # Level 3 unrolls short loops that 2 vectorises.
}
# That pass would compile each small loop inside a fused function a second time.
_FUSED_LOOP_OPTIONS = {"xla_disable_hlo_passes": "small-while-loop-hoisting"}
_MAX_LOADED_EXECUTABLES = 512
_LOOKUP_LOCK = threading.Lock()


class Program:
    """A jitted `function`. With the compilation cache on, its CPU executables are stored whole."""

    def __init__(
        self, function: Callable[..., Any], static_count: int = 0, options: Any = None
    ) -> None:
        """The first `static_count` arguments are static, and `options` are those of XLA."""
        self.function, self.static_count, self.options = function, static_count, options
        static_argnums = range(static_count)
        self.jitted = jax.jit(function, static_argnums=static_argnums, compiler_options=options)

    def __call__(self, *args: Any) -> Any:
        return self.bind(*args).load()(*args)

    def bind(self, *args: Any) -> "Call":
        """Return the program for `args`, in which a `ShapeDtypeStruct` may stand for an array."""
        return Call(self, args, _find_shared_executable(self, args))


@cache
def jit_loop(function: Callable[..., Any], is_fused: bool, static_count: int = 0) -> Program:
    """Return the `Program` of `function` with the compiler options for a long loop."""
    options = _LOOP_OPTIONS | _FUSED_LOOP_OPTIONS if is_fused else _LOOP_OPTIONS
    return Program(function, static_count, options)


class _SharedExecutable:
    """This process's copy of the executable in `entry`, which only one thread loads or compiles."""

    def __init__(self, entry: CacheEntry) -> None:
        self.entry, self._load_lock, self._compile_lock = entry, threading.Lock(), threading.Lock()
        self._executable: Any = None

    def load(self, args: tuple[Any, ...]) -> Any:
        """Return the executable, or None if it has yet to be compiled."""
        with self._load_lock:
            if self._executable is None and (executable := self.entry.load(args)):
                self._executable = executable
            return self._executable

    def compile(self, lowered: jax.stages.Lowered) -> Any:
        with self._compile_lock:
            # A library such as LAPACK is initialised by lowering, which a warm process would skip.
            if self._executable is None and "stablehlo.custom_call" in lowered.as_text():
                self._executable = lowered.compile()
            elif self._executable is None:
                with disable_jax_cache():
                    self._executable = lowered.compile()
                self.entry.store(self._executable)
            return self._executable


class Call(NamedTuple):
    """A program for the types of `args`. If `shared` is None, `jax.jit` does all the caching."""

    program: Program
    args: tuple[Any, ...]
    shared: _SharedExecutable | None

    def trace(self) -> jax.stages.Traced:
        return self.program.jitted.trace(*self.args)

    def get_output_types(self, sharding: Any = None) -> Any:
        """Return a `ShapeDtypeStruct` with `sharding` for each array of the result."""
        outputs = (self._read_executable() or self.trace()).out_info
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), outputs
        )

    def lower(self) -> Callable[[], Any]:
        """Do the part of compiling that holds the GIL, and return a function for the rest."""
        if executable := self._read_executable():
            return lambda: executable
        lowered = self.trace().lower()
        return partial(self.shared.compile, lowered) if self.shared else lowered.compile

    def load(self) -> Callable[..., Any]:
        """Return the function for arguments like `args`, so that a loop calls `bind` once."""
        if self.shared is None:
            return self.program.jitted
        executable, first = self.lower()(), self.program.static_count
        return lambda *args: executable(*args[first:])

    def _read_executable(self) -> Any:
        return self.shared and self.shared.load(self.args[self.program.static_count :])


def _find_shared_executable(program: Program, args: tuple[Any, ...]) -> _SharedExecutable | None:
    is_enabled = get_file_cache() and can_store_executables()
    if not is_enabled or jax.config.jax_disable_jit or is_tracing():
        return None
    leaves, structure = jax.tree.flatten(args[program.static_count :])
    shardings = {x.sharding for x in leaves if _is_committed(x)}
    devices = set().union(*(sharding.device_set for sharding in shardings))
    device = next(iter(devices), None) or jax.default_device.value or jax.local_devices()[0]
    if len(devices) > 1 or getattr(device, "platform", None) != "cpu":
        return None
    # Not the types themselves: those of a loaded executable's results equal no others.
    array_types = tuple((x.shape, x.dtype, x.weak_type) for x in map(jax.typeof, leaves))
    types = args[: program.static_count], structure, array_types, bool(devices)
    with _LOOKUP_LOCK:
        return _get_shared_executable(program, device, types, get_trace_context())


@lru_cache(maxsize=_MAX_LOADED_EXECUTABLES)
def _get_shared_executable(
    program: Program, device: Any, types: Any, _trace_context: Any
) -> _SharedExecutable | None:
    file_cache, signature = get_file_cache(), (program.function, program.options, types)
    entry = find_entry(file_cache, device, signature) if file_cache else None
    return _SharedExecutable(entry) if entry else None


def _is_committed(leaf: Any) -> bool:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.sharding is not None
    return isinstance(leaf, jax.Array) and not is_traced(leaf) and leaf.committed
