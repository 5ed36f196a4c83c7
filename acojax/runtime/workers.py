"""Threads that inherit the caller's JAX settings, concurrent compilation, and the progress bar.

`jax.enable_x64` and `jax.default_device` are thread-local, so a plain thread would ignore them.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
from tqdm import tqdm

from acojax.backend.programs import TRACING_LOCK, Call


class WorkerPool:
    """A thread pool whose tasks have the JAX settings of the thread that submits them.

    Attributes:
        cancellation: Set by `close`. A long task passes it to `run_chunks`.
    """

    def __init__(self, thread_count: int | None = None, devices: Sequence[Any] = ()) -> None:
        """If there are several `devices`, each thread has one of them as its default device."""
        self.cancellation, self._local = threading.Event(), threading.local()
        cycle = itertools.cycle(devices if len(devices) > 1 else [None])
        self._executor = ThreadPoolExecutor(
            thread_count, initializer=lambda: setattr(self._local, "device", next(cycle))
        )

    def submit[Result](self, function: Callable[..., Result], *args: Any) -> Future[Result]:
        task = _bind_settings(partial(function, *args))
        return self._executor.submit(lambda: task(self._local.device))

    def close(self, wait: bool = True) -> None:
        """Cancel all tasks. If `wait` is true, block until the running ones have returned."""
        self.cancellation.set()
        self._executor.shutdown(wait, cancel_futures=True)


class ProgressBar(tqdm):
    """A `tqdm` with a thread lock. The default lock starts a process to track a semaphore."""


ProgressBar.set_lock(threading.RLock())


def start_thread[Result](function: Callable[[], Result], daemon: bool = False) -> Future[Result]:
    """Call `function` in a new thread, with the caller's JAX settings.

    A `daemon` must run no JAX program, since the interpreter may exit during it.
    """
    future: Future[Result] = Future()
    task = _bind_settings(function)

    def complete_future() -> None:
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=complete_future, daemon=daemon).start()
    return future


def compile_programs(bind_functions: Iterable[Callable[[], Call]]) -> None:
    """Load or compile programs once, before every worker thread would compile them for itself.

    Tracing holds the GIL and compiling does not. So they are traced one at a time, and compiled
    concurrently: list the slowest to compile first.
    """

    def start_compiling(bind: Callable[[], Call]) -> Future[Any]:
        with TRACING_LOCK:
            return start_thread(bind().lower())

    for future in [*map(start_compiling, bind_functions)]:
        future.result()


def _bind_settings[Result](function: Callable[[], Result]) -> Callable[..., Result]:
    is_x64, caller_device = jax.enable_x64.value, jax.default_device.value

    def call(device: Any = None) -> Result:
        with jax.enable_x64(is_x64), jax.default_device(device or caller_device):
            return function()

    return call
