"""The CPU's cores, and the single-thread device on which fused loops run."""

import os
import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import jax

from acojax.backend.compat import create_single_thread_device

_DEVICE_LOCK = threading.Lock()
_create_device_once = cache(create_single_thread_device)


def count_cpu_cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_single_thread_device() -> Any:
    """Return a CPU device whose client has one thread, and runs programs in the calling thread.

    On a client with several threads, XLA does not fuse a loop that uses two large arrays at once,
    and runs it up to 30 times as slowly.
    """
    with _DEVICE_LOCK:
        return _create_device_once()


def is_single_thread_device(device: Any) -> bool:
    """Return whether `device` is that of `get_single_thread_device`, without creating it."""
    return bool(_create_device_once.cache_info().currsize) and device is _create_device_once()


def has_cpu_threads() -> bool:
    """Return whether a `jax.jit` that is called here compiles for several CPU threads."""
    is_one_core = count_cpu_cores() == 1 or is_single_thread_device(jax.default_device.value)
    return jax.default_backend() == "cpu" and not is_one_core


def one_core() -> AbstractContextManager[Any]:
    """Return a context in which a `jax.jit` of `run` is as fast as `sweep` at any problem size.

    Within it, JAX's default device is a CPU with one thread, on which XLA compiles a run's loop as
    one function. Make the first call of the jitted function, and every later one, inside the
    context.
    """
    return jax.default_device(get_single_thread_device())


def use_one_core_if(is_fused: bool) -> AbstractContextManager[Any]:
    """Return the context in which to compile and call a program: `one_core()` if `is_fused`."""
    return one_core() if is_fused else nullcontext()
