"""Sweeps in other processes and on several devices give the rows of a local one."""

import pickle
import sys
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import jax
import numpy as np
import pytest
from distributed import Client, LocalCluster

import acojax
from acojax.sweeps import executors
from tests.support.processes import run_python, start_python, wait_until
from tests.support.tables import assert_same_rows


def test_a_thread_pool_gives_the_same_rows():
    arguments = acojax.ea(), acojax.onemax(1000)
    with ThreadPoolExecutor(3) as pool:
        assert_same_rows(acojax.sweep(*arguments, executor=pool), acojax.sweep(*arguments))


def test_a_process_pool_runs_an_algorithm_from_a_script_and_reports_errors(tmp_path):
    script = """
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
import jax.numpy as jnp, pytest, acojax

@acojax.pytree
class Count(acojax.Algorithm):
    step: int
    def init(self, problem, seed): return jnp.int32(0)
    def ask(self, state): return state >> jnp.arange(4) & 1
    def tell(self, state, candidate, score): return state + self.step

if __name__ == "__main__":
    jnp.zeros(3).sum()
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        counts = [Count(jnp.int32(step)) for step in (1, 5)]
        print(acojax.sweep(counts, acojax.onemax(4), runs=1, executor=pool)["T"])
        with pytest.raises(ValueError, match="NaN"):
            acojax.sweep(counts[0], acojax.bit_function(lambda bits: jnp.nan, 4), executor=pool)
"""
    (tmp_path / "script.py").write_text(script)
    process = run_python(tmp_path, "script.py")
    assert process.stdout == "[15  3]\n", process.stderr
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("statement", ["pass", "acojax.sweep"])
def test_a_worker_forked_after_jax_started_is_rejected_with_the_remedy(statement, tmp_path):
    """The fork comes before or after the modules of `sweep` are imported."""
    script = f"""
import multiprocessing, jax, acojax
from concurrent.futures import ProcessPoolExecutor

jax.numpy.zeros(3).sum()
{statement}
with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork")) as pool:
    pool.submit(abs, 0).result()
    acojax.sweep(acojax.ea(), acojax.onemax(8), runs=1, executor=pool)
"""
    process = run_python(tmp_path, "-c", script)
    message = process.stderr.splitlines()[-1]
    assert message.startswith("ValueError: a worker was forked after JAX started"), process.stderr
    assert '"spawn"' in message


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's threads")
def test_a_forked_worker_that_started_jax_itself_is_accepted(tmp_path):
    script = """
import multiprocessing, jax, acojax
from concurrent.futures import ProcessPoolExecutor

jax.config.update("jax_threefry_partitionable", False)
arguments = acojax.ea(), acojax.onemax(8)
with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork")) as pool:
    pool.submit(jax.device_count).result()
    expected = acojax.run(*arguments, acojax.run_key(0, 0)).T
    print(acojax.sweep(*arguments, runs=1, executor=pool)["T"][0] == expected)
"""
    process = run_python(tmp_path, "-c", script)
    assert (process.stdout, process.returncode) == ("True\n", 0), process.stderr


LARGE_PROBLEM = acojax.tsp(matrix=np.random.default_rng(0).integers(1, 99, (150, 150)))
LARGE_SWEEP = {"algorithms": acojax.ant_system(ants=2), "problems": LARGE_PROBLEM, "t_max": 4}


class RecordingExecutor(Executor):
    """One worker, replaced with a new one after `restart_index` tasks. It records task sizes."""

    def __init__(self, restart_index):
        self.task_sizes, self._restart_index = [], restart_index

    def submit(self, function, *arguments):
        if len(self.task_sizes) in (0, self._restart_index):
            executors._CACHE.clear()
        self.task_sizes.append(len(pickle.dumps(arguments)))
        future = Future()
        future.set_result(function(*arguments))
        return future


@pytest.mark.slow
def test_a_large_problem_is_sent_once_to_a_worker_and_again_to_its_replacement(monkeypatch):
    expected = acojax.sweep(**LARGE_SWEEP, runs=12)
    monkeypatch.setattr("acojax.sweeps.executors._MAX_QUEUED_TASKS", 1)
    monkeypatch.setattr("acojax.sweeps.executors._MIN_QUEUED_TASKS", 1)
    executor = RecordingExecutor(restart_index=6)
    assert_same_rows(acojax.sweep(**LARGE_SWEEP, runs=12, executor=executor), expected)
    assert len(executor.task_sizes) >= 12
    assert sum(size > 150**2 for size in executor.task_sizes) == 2


@pytest.mark.filterwarnings("ignore")
def test_dask_gets_a_large_problem_once(monkeypatch):
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    options |= {"protocol": "tcp://", "processes": False, "threads_per_worker": 1}
    cluster = LocalCluster(n_workers=2, **options)
    executors._CACHE.clear()
    with cluster, Client(cluster) as client:
        task_sizes, submit = [], client.submit

        def record_task(function, *arguments, **options):
            task_sizes.append(len(pickle.dumps(arguments)))
            return submit(function, *arguments, **options)

        monkeypatch.setattr(client, "submit", record_task)
        runs = acojax.sweep(**LARGE_SWEEP, runs=12, executor=client.get_executor())
    assert_same_rows(runs, acojax.sweep(**LARGE_SWEEP, runs=12))
    assert [size > 150**2 for size in task_sizes] == [True] + [False] * 12


@pytest.mark.parametrize("name", ["acojax", "jax", "jaxlib", "Python", "jax_default_prng_impl"])
def test_a_worker_with_another_version_or_setting_is_rejected(name, monkeypatch):
    worker = executors.get_environment()
    environments = iter([worker | {name: "other"}])
    monkeypatch.setattr(executors, "get_environment", lambda: next(environments, worker))
    expected = f"a worker on .* has {name} {worker[name]}, but the calling process has other: "
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match=expected):
        acojax.sweep(acojax.ea(), acojax.onemax(8), executor=pool)


def test_a_worker_that_lacks_the_module_of_its_task_is_rejected(monkeypatch):
    def run_remote_slice(*_):
        raise ModuleNotFoundError("No module named 'acojax.sweeps'", name="acojax.sweeps")

    monkeypatch.setattr(executors, "run_remote_slice", run_remote_slice)
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="another version of aco"):
        acojax.sweep(acojax.ea(), acojax.onemax(8), executor=pool)


@pytest.mark.usefixtures("x64_off")
def test_a_64_bit_array_reaches_a_worker_unrounded():
    with jax.enable_x64(True):
        key, data = executors.serialise_object(jax.numpy.array([2**40 + 1]), {})
    assert executors.load_object(key, {key: data}).tolist() == [2**40 + 1]


@pytest.mark.slow
def test_every_device_is_used(tmp_path):
    script = """
import acojax
from acojax.sweeps import programs
devices, get_program = set(), programs.get_chunk_program

class Spy:
    def __init__(self, options):
        self.program, self.bind = get_program(options), get_program(options).bind
    def __call__(self, *args):
        results = self.program(*args)
        devices.update(results[1].is_halted.devices())
        return results

programs.get_chunk_program = Spy
runs = acojax.sweep(acojax.ea(), acojax.onemax(30), runs=40, mapping="vmap", out="out")
print(len(devices))
"""
    process = run_python(tmp_path, "-c", script, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")
    assert process.stdout == "2\n", process.stderr
    local = acojax.sweep(acojax.ea(), acojax.onemax(30), runs=40, engine="step")
    assert_same_rows(acojax.load(tmp_path / "out"), local)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_dask_cluster_that_loses_a_worker_gives_the_same_rows(tmp_path):
    flags = "--algorithm=ea --function=onemax --n=1000 --runs=3000 --out=out"
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    with LocalCluster(n_workers=0, **options) as cluster, Client(cluster) as client:
        address = cluster.scheduler_address
        worker = f"-m distributed.cli.dask_worker {address} --host 127.0.0.1 --nthreads 1"
        worker += " --no-nanny --no-dashboard"
        processes = [start_python(tmp_path, *worker.split()) for _ in range(2)]
        try:
            client.wait_for_workers(2, timeout=120)
            sweep = start_python(
                tmp_path, "-m", "acojax", "sweep", f"--scheduler={address}", *flags.split()
            )
            processes.append(sweep)
            wait_until(lambda: any(tmp_path.glob("out/parts/*.npz")) or sweep.poll() is not None)
            processes[0].kill()
            assert len(acojax.load(tmp_path / "out")["run"]) < 3000
            errors = sweep.communicate(timeout=240)[1]
            assert sweep.returncode == 0, errors
        finally:
            for process in processes:
                process.kill()
                process.communicate()
    local = acojax.sweep(acojax.ea(), acojax.onemax(1000), runs=3000)
    assert_same_rows(acojax.load(tmp_path / "out"), local)
