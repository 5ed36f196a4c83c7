"""Finishing, in a background process, the compilation that `acojax solve --seconds` cut short.

Otherwise a budget that is shorter than the compilation would never search, however often the
command is repeated.
"""

__lazy_modules__ = ["jax", "acojax.backend.file_cache"]  # A redundant process exits before these.

import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock
import jax

import acojax
from acojax.backend.file_cache import get_file_cache

_MAX_PROBLEM_BYTES = 2**25  # A larger problem takes too long to copy after the deadline.
_LOCK_NAME = "warming.lock"
_NICENESS = 10


def start_warming(problem: Any, algorithm: Any, has_checkpoint: bool) -> None:
    """Start a process that runs a few iterations on a CPU, with no output other than the cache."""
    cache = get_file_cache()
    byte_count = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(problem))
    if cache is None or jax.default_backend() != "cpu" or byte_count > _MAX_PROBLEM_BYTES:
        return
    with suppress(OSError), tempfile.TemporaryFile() as file:
        pickle.dump((problem, algorithm, has_checkpoint), file)
        file.seek(0)
        directory = cache.directory.absolute()
        subprocess.Popen(
            [sys.executable, "-m", __name__, directory / _LOCK_NAME],
            cwd=Path(__file__).parents[2],  # `-m` imports from here, so not from the user's files.
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(directory)},
            stdin=file,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        print(
            "A background process compiles any missing programs for the next run.", file=sys.stderr
        )


def main(lock_path: str) -> None:
    """The lock keeps a loop of short commands from starting more than one process at a time."""
    with suppress(filelock.Timeout), filelock.FileLock(lock_path, blocking=False):
        if hasattr(os, "nice"):
            os.nice(_NICENESS)
        acojax.enable_compilation_cache()
        problem, algorithm, has_checkpoint = pickle.load(sys.stdin.buffer)
        with tempfile.TemporaryDirectory() as directory:
            checkpoint = Path(directory, "search.npz") if has_checkpoint else None
            for iterations in range(1, 2 + has_checkpoint):  # Resuming needs further programs.
                acojax.solve(problem, algorithm, iterations=iterations, checkpoint=checkpoint)


if __name__ == "__main__":
    main(sys.argv[1])
