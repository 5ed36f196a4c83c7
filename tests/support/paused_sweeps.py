"""Interrupt a sweep at its first paused batch, and check that a later sweep continues it."""

import pytest

from acojax.sweeps import batch, executors


def pause_and_continue(monkeypatch, directory, run_first_sweep, run_second_sweep):
    """Return the result of `run_second_sweep`. Both functions take the keyword `out`."""
    continued_rows = []

    def run_until_paused(bundle, tasks, cancellation):
        if list(directory.glob("paused/*.npz")):
            raise KeyboardInterrupt
        return batch.run_slice(bundle, tasks)

    def record_continued_rows(bundle, tasks, cancellation):
        is_paused = "leg" in tasks[0]  # Format 1's key for the pass index of a paused batch.
        continued_rows.extend(tasks[0]["rows"] if is_paused else [])
        return batch.run_slice(bundle, tasks)

    monkeypatch.setattr("acojax.sweeps.sweep.save_plots", lambda *_: None)
    with monkeypatch.context() as patch:
        patch.setattr(batch, "_FIRST_CHUNK_STEPS", 50)
        patch.setattr(batch, "_SLICE_SECONDS", 0)
        patch.setattr(batch, "_PAUSED_BYTES_PER_SECOND", 1e18)
        patch.setattr(executors, "run_slice", run_until_paused)
        with pytest.raises(KeyboardInterrupt):
            run_first_sweep(out=directory)
    monkeypatch.setattr(executors, "run_slice", record_continued_rows)
    result = run_second_sweep(out=directory)
    assert continued_rows
    return result
