"""Every use of JAX's private or experimental API, other than reading jaxprs and writing kernels.

Each import is inside the function that needs it. Where a function only affects speed, a JAX release
without that import makes acojax slower and changes no result. Check this module first after
upgrading JAX.
"""

__lazy_modules__ = ["jax", "numpy"]  # The command line validates numbers before it loads JAX.

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import jax
import numpy as np

_BUFFER_ALIGNMENT_BYTES = 64  # XLA copies a host array that has less.
_THREAD_COUNT_VARIABLE = "PJRT_NPROC"  # XLA reads it when it creates a client.
_FOLDING_LOCK = threading.RLock()


def is_traced(value: Any) -> bool:
    """Return whether `value` is a JAX tracer."""
    return not isinstance(value, int | float) and isinstance(value, jax.core.Tracer)


def get_array_module(*values: Any) -> Any:
    """Return `jax.numpy` if one of `values` is traced, and else NumPy, which compiles nothing."""
    return jax.numpy if any(map(is_traced, values)) else np


def has_traced_leaves(tree: Any) -> bool:
    return any(map(is_traced, jax.tree.leaves(tree)))


def is_tracing() -> bool:
    """Return whether a JAX transformation is active, even if no argument is a tracer."""
    from jax.extend.core import get_opaque_trace_state

    current_state = get_opaque_trace_state()
    with suspend_tracing():
        return current_state != get_opaque_trace_state()


def suspend_tracing() -> AbstractContextManager[Any]:
    """Return a context in which operations run eagerly, even inside a caller's `jit`."""
    return jax.core.eval_context()


def create_single_thread_device() -> Any:
    """Return a CPU device whose client has one thread, or else JAX's own CPU device."""
    default_device = jax.devices("cpu")[0]  # First, so that JAX's own client gets all threads.
    try:
        from jaxlib.xla_client import make_cpu_client
    except ImportError:
        return default_device
    previous = os.environ.get(_THREAD_COUNT_VARIABLE)
    os.environ[_THREAD_COUNT_VARIABLE] = "1"
    try:
        client: Any = make_cpu_client(asynchronous=False, num_devices=1)
        return client.devices()[0]
    finally:
        del os.environ[_THREAD_COUNT_VARIABLE]
        os.environ.update({} if previous is None else {_THREAD_COUNT_VARIABLE: previous})


def allocate_shared_vector(size: int, device: Any) -> tuple[Any, Any]:
    """Return a float64 NumPy vector, and an argument for compiled code that has the same memory.

    The argument is a JAX array if `device` can alias the vector, which saves a transfer in every
    call. Write to the vector only between calls. It requires 64-bit mode.
    """
    memory = np.zeros(8 * size + _BUFFER_ALIGNMENT_BYTES, np.uint8)
    vector = np.ndarray(size, np.float64, memory, -memory.ctypes.data % _BUFFER_ALIGNMENT_BYTES)
    array = jax.device_put(vector, device, may_alias=True)
    is_aliased = device.platform == "cpu" and array.unsafe_buffer_pointer() == vector.ctypes.data
    return vector, array if is_aliased else vector


def mark_call_as_fused[Results](results: Results) -> Results:
    """Ask XLA:CPU to compile the call that produced `results` as one function."""
    try:
        from jax.experimental.xla_metadata import set_xla_metadata
    except ImportError:
        return results
    return set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")


def replace_file_cache(create_cache: Callable[[str], Any]) -> None:
    """Store JAX's compilation cache in `create_cache(directory)`, unless it is at a URL."""
    try:
        from jax._src import compilation_cache
        from jax._src.compilation_cache import get_file_cache, reset_cache
    except ImportError:
        return
    create_jax_cache = getattr(get_file_cache, "original", get_file_cache)

    def get_cache(path: str) -> Any:
        return create_jax_cache(path) if "://" in str(path) else (create_cache(path), path)

    vars(get_cache)["original"] = create_jax_cache
    compilation_cache.get_file_cache = get_cache
    reset_cache()


@cache
def can_store_executables() -> bool:
    """Return whether this release of JAX has what the next five functions import."""
    try:
        with disable_jax_cache():
            get_trace_context(), describe_compiler(jax.local_devices()[0])
        import_module("jax.experimental.serialize_executable")
    except (ImportError, AttributeError, RuntimeError):
        return False
    return True


def disable_jax_cache() -> AbstractContextManager[Any]:
    """Return a context in which this thread neither reads nor writes JAX's compilation cache."""
    from jax._src.config import enable_compilation_cache

    return enable_compilation_cache(False)


def get_trace_context() -> Any:
    """Return the hashable settings for which `jax.jit` keeps separate programs."""
    from jax._src.config import trace_context

    return trace_context()


def describe_compiler(device: Any) -> str:
    """Return a string that identifies XLA's version, and the instruction set of `device`."""
    from jaxlib.version import __version__
    from jaxlib.xla_client import get_topology_for_devices

    return f"{__version__} {get_topology_for_devices([device]).fingerprint()}"


def serialise_executable(compiled: Any) -> tuple[bytes, Any]:
    """Return the bytes of a `jax.stages.Compiled`, and the structure of its results."""
    from jax.experimental.serialize_executable import serialize

    data, _, output_structure = serialize(compiled)
    return data, output_structure


def load_executable(data: bytes, output_structure: Any, args: Any, device: Any) -> Any:
    """Invert `serialise_executable`, for a program that takes the tuple `args` on `device`."""
    from jax.experimental.serialize_executable import deserialize_and_load

    input_structure = jax.tree.structure((args, {}))
    return deserialize_and_load(data, input_structure, output_structure, device.client, [device])


def is_runtime_started() -> bool:
    """Return whether this process has initialised JAX's back ends, without initialising them."""
    try:
        from jax._src.xla_bridge import backends_are_initialized
    except ImportError:
        return False
    return backends_are_initialized()


@contextmanager
def disable_literal_folding() -> Iterator[None]:
    """Keep the conversion of a literal as an equation: `int32_array * 10**12` would wrap it.

    Results depend on this, so it has no fallback. Other threads' traces only gain a redundant
    conversion.
    """
    from jax._src.interpreters.partial_eval import const_fold_rules

    with _FOLDING_LOCK, _get_folding_context()(True):
        rules = dict(const_fold_rules)
        const_fold_rules.pop(jax.lax.convert_element_type_p, None)
        try:
            yield
        finally:
            const_fold_rules.update(rules)


@cache
def _get_folding_context() -> Any:
    """Return the context that separates these traces from others in JAX's caches."""
    return jax.make_user_context(False)
