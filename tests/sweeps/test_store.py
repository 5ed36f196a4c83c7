"""A sweep's output directory: its contents, resuming from it, and rejecting it."""

import csv
import errno
import json
import os
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import acojax
from acojax.sweeps import batch, executors, store
from tests.support.devices import needs_cpu
from tests.support.tables import assert_same_rows

ANTS, PROBLEM = [acojax.mmas(0.1), acojax.mmas(0.5)], acojax.random_linear(60)
OPTIONS = {"runs": 4, "seed": 2, "indicators": True, "history": True}


def sweep(out, algorithms=ANTS, problem=PROBLEM, **options):
    return acojax.sweep(algorithms, problem, out=out, **OPTIONS | options)


def read_contents(path):
    return {x: (x.stat().st_mtime_ns, x.is_file() and x.read_bytes()) for x in path.rglob("*")}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    return out, sweep(out)


@pytest.fixture
def frequent_writes(monkeypatch):
    """Pause after every chunk, write at once, and draw no plots."""
    monkeypatch.setattr(batch, "_SLICE_SECONDS", 0)
    monkeypatch.setattr(batch, "_PAUSED_BYTES_PER_SECOND", 1e18)
    monkeypatch.setattr(batch, "_FIRST_CHUNK_STEPS", 200)
    monkeypatch.setattr(store, "_WRITE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("acojax.sweeps.sweep.save_plots", lambda *_: None)


@pytest.mark.slow
def test_the_directory_has_standard_files_that_load_as_the_rows(finished):
    out, runs = finished
    assert_same_rows(acojax.load(out), runs)
    header = json.loads((out / "sweep.json").read_text())
    assert (header["format"], header["configuration"]["runs"]) == (1, 4)
    assert {"acojax", "jax", "backend"} <= set(header["versions"][0])
    [part] = out.glob("parts/*")
    with np.load(part, allow_pickle=False) as arrays:
        np.testing.assert_array_equal(arrays["T"], runs["T"][arrays["rows"]])

    lines = (out / "runs.csv").read_text().splitlines()
    assert lines[0].startswith("algorithm,function,n,rho,run,T,solved,f_max,mm,P,nu,")
    assert [int(row["T"]) for row in csv.DictReader(lines)] == runs["T"].tolist()
    assert {"summary.csv", "ecdf.png", "scaling_rho.png"} <= set(os.listdir(out))


def test_a_finished_sweep_is_not_run_again(finished, frequent_writes, monkeypatch):
    monkeypatch.delattr(executors, "run_slice")
    assert_same_rows(sweep(finished[0]), finished[1])


@pytest.mark.slow
@needs_cpu
def test_a_repeatedly_full_disk_loses_no_row(finished, frequent_writes, tmp_path, monkeypatch):
    """Each attempt writes so little that only the paused batches let the sweep progress."""
    capacity, fsync = [], os.fsync

    def fsync_until_full(descriptor):
        if not capacity:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(capacity.pop() and descriptor)

    monkeypatch.setattr(os, "fsync", fsync_until_full)
    failures = []
    for attempt in range(200):
        capacity[:] = [True] * min(attempt, 17)
        try:
            runs = sweep(tmp_path)
            break
        except OSError as error:
            failures.append(error.filename)
    assert len(failures) > 10
    assert all(name.startswith(str(tmp_path)) for name in failures)
    assert_same_rows(runs, finished[1])
    assert (tmp_path / "runs.csv").read_bytes() == (finished[0] / "runs.csv").read_bytes()
    assert not [*tmp_path.glob("paused/*"), *tmp_path.rglob("*unfinished")]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"seed": 3}, "seed"),
        ({"runs": 5}, "runs"),
        ({"t_max": 10}, "t_max"),
        ({"engine": "active"}, "parameters"),
        ({"algorithms": ANTS[::-1]}, "parameters"),
        ({"problem": acojax.linear(np.arange(60))}, "functions"),
    ],
)
def test_another_sweep_is_rejected_and_changes_no_file(finished, change, reason):
    before = read_contents(finished[0])
    with pytest.raises(ValueError, match=f"holds a different sweep .*{reason}"):
        sweep(finished[0], **change)
    assert read_contents(finished[0]) == before


def test_an_edited_function_is_another_sweep_but_another_mapping_is_not(frequent_writes, tmp_path):
    def sweep_custom_function(target, **options):
        problem = acojax.bit_function(lambda bits: jnp.sum(bits == target), 8, optimum=8)
        return acojax.sweep(acojax.ea(), problem, runs=2, out=tmp_path, **options)

    assert_same_rows(sweep_custom_function(1), sweep_custom_function(1, mapping="vmap"))
    with pytest.raises(ValueError, match="other code"):
        sweep_custom_function(0)


@pytest.mark.parametrize("name", ["runs.csv", "sweep.json"])
def test_a_directory_with_other_files_is_rejected_and_unchanged(tmp_path, name):
    (tmp_path / name).write_text("[1]")
    before = read_contents(tmp_path)
    with pytest.raises(ValueError, match="is not empty"):
        sweep(tmp_path)
    assert read_contents(tmp_path) == before


@pytest.mark.slow
def test_a_damaged_part_is_named_and_its_runs_can_be_redone(finished, frequent_writes, tmp_path):
    shutil.copytree(finished[0], tmp_path, dirs_exist_ok=True)
    [part] = tmp_path.glob("parts/*")
    part.write_bytes(part.read_bytes()[:-50])
    with pytest.raises(ValueError, match=f"{part.name} is damaged"):
        sweep(tmp_path)
    part.unlink()
    (tmp_path / "paused").mkdir(exist_ok=True)
    (tmp_path / "paused" / "0.npz").write_text("damaged too")
    assert_same_rows(sweep(tmp_path), finished[1])


def test_a_later_format_is_rejected(finished, tmp_path):
    header = json.loads((finished[0] / "sweep.json").read_text())
    (tmp_path / "sweep.json").write_text(json.dumps(header | {"format": 2}))
    with pytest.raises(ValueError, match="needs a newer acojax"):
        acojax.load(tmp_path)


def test_csv_fields_are_quoted_and_formulas_escaped(tmp_path):
    names = ['a,"b"\nc', "=1+1", "ρ"]  # noqa: RUF001
    acojax.Table(name=np.array(names)).to_csv(tmp_path / "names.csv")
    with open(tmp_path / "names.csv", newline="", encoding="utf-8") as file:
        assert [row["name"] for row in csv.DictReader(file)] == [names[0], "'=1+1", names[2]]
