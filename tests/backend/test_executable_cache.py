"""Whole executables on disk: a warm process does not trace, and is never served stale code."""

import json
import shutil
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import acojax
from acojax.backend import programs
from acojax.backend.executable_cache import find_entry
from acojax.backend.file_cache import FileCache
from acojax.backend.snapshot import snapshot_function
from acojax.engine.random import to_uniform
from tests.support.processes import run_python, start_python, wait_until

PRELUDE = """
import jax, json, numpy as np, acojax
events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
acojax.enable_compilation_cache()
def report(*values):
    count = sum(name.startswith("/jax/core/compile/") for name in events)
    print(json.dumps([count, *values]))
"""
TO_UNIFORM = """
from acojax.backend.programs import Program
from acojax.engine.random import to_uniform
report(float(Program(to_uniform)(np.uint32(0))) * 2**32)
"""


def run_script(directory, script, **environment):
    """Return the number of traces, lowerings and compilations, and the reported values."""
    process = run_python(directory, "-c", PRELUDE + script, JAX_PLATFORMS="cpu", **environment)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def list_entries(directory):
    return [x for x in (directory / "cache/acojax").glob("*.acojax") if ".tmp" not in x.name]


@pytest.mark.slow
def test_a_warm_process_traces_nothing_for_a_new_instance(tmp_path):
    script = """
import sys
problem = acojax.tsp(np.random.default_rng(0).random(({n}, 2)), name="cities{n}")
report(acojax.solve(problem, iterations=3).cost, "scipy" in sys.modules)
"""
    assert run_script(tmp_path, script.format(n=40))[0] > 0
    problem = acojax.tsp(np.random.default_rng(0).random((45, 2)))
    expected_cost = acojax.solve(problem, iterations=3, engine="walk").cost
    assert run_script(tmp_path, script.format(n=45)) == [0, expected_cost, False]


@pytest.mark.slow
def test_a_warm_sweep_and_run_trace_nothing(tmp_path):
    script = """
algorithm, problem = acojax.mmas(0.1), acojax.onemax(200)
runs = acojax.sweep(algorithm, problem, runs=3, indicators=True)
report(runs["T"].tolist(), runs["mm"].tolist(), int(acojax.run(algorithm, problem).T))
"""
    (cold_count, *cold), (warm_count, *warm) = (run_script(tmp_path, script) for _ in range(2))
    assert (cold_count > 0, warm_count, warm) == (True, 0, cold)


@pytest.mark.slow
def test_an_edit_to_acojax_takes_effect(tmp_path):
    """An edit during a process must not store the old code's program under the new code's key."""
    package = tmp_path / "acojax"
    shutil.copytree(Path(acojax.__file__).parent, package, ignore=shutil.ignore_patterns("*.pyc"))
    edit = """
import acojax.engine.random, pathlib
path = pathlib.Path("acojax/engine/random.py")
path.write_text(path.read_text().replace("+ 0.5) * 2.0**-32", "+ 1.5) * 2.0**-32"))
"""
    options = {"PYTHONDONTWRITEBYTECODE": "1"}
    assert run_script(tmp_path, TO_UNIFORM, **options)[1] == 0.5
    assert run_script(tmp_path, TO_UNIFORM, **options) == [0, 0.5]
    assert run_script(tmp_path, edit + TO_UNIFORM, **options)[1] == 0.5
    assert run_script(tmp_path, TO_UNIFORM, **options)[1] == 1.5


@pytest.mark.slow
def test_an_edit_to_a_users_function_or_class_takes_effect(tmp_path):
    script = """
factor = {factor}
@acojax.pytree
class Scaled(acojax.ConstructionProblem):
    shape = (3, 3)
    begin, row = lambda *_: np.zeros(3, np.int32), lambda *_: 0
    allowed, extend = lambda *_: np.ones(3), lambda _, partial, column: partial
    def cost(self, solution):
        return factor * solution.sum()
problems = acojax.permutation(lambda x: factor * x.sum(), 3), Scaled()
report(*(problem.exact_cost(np.arange(3, dtype=np.int32)) for problem in problems))
"""
    for factor in (2, 5, 2):
        assert run_script(tmp_path, script.format(factor=factor))[1:] == [3 * factor] * 2


@pytest.mark.slow
def test_a_short_budget_leaves_the_cache_warm(tmp_path):
    arguments = "-m", "acojax", "solve", "--random=20"
    process = run_python(tmp_path, *arguments, "--seconds=0", JAX_PLATFORMS="cpu")
    assert "background process" in process.stderr
    wait_until(lambda: len(list_entries(tmp_path)) == 2)
    options = {"JAX_LOG_COMPILES": "1", "JAX_PLATFORMS": "cpu"}
    process = start_python(tmp_path, *arguments, "--iterations=1", **options)
    assert "Finished" not in process.communicate()[1]
    assert process.returncode == 0


@pytest.mark.slow
def test_a_short_budget_also_compiles_what_resuming_needs(tmp_path):
    arguments = "-m", "acojax", "solve", "--random=20", "--algorithm=mmas", "--local_search=none"
    arguments += ("--checkpoint=search.npz",)
    cold = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    assert run_python(tmp_path, *arguments, "--iterations=1", **cold).returncode == 0
    process = run_python(tmp_path, *arguments, "--seconds=0", JAX_PLATFORMS="cpu")
    assert "background process" in process.stderr
    wait_until(lambda: list_entries(tmp_path))
    with filelock.FileLock(tmp_path / "cache/acojax/warming.lock"):
        entries = set(list_entries(tmp_path))
    assert run_python(tmp_path, *arguments, "--iterations=2", JAX_PLATFORMS="cpu").returncode == 0
    assert set(list_entries(tmp_path)) == entries


@pytest.fixture
def cache(tmp_path, monkeypatch):
    file_cache = FileCache(tmp_path, 2**20)
    monkeypatch.setattr(programs, "get_file_cache", lambda: file_cache)
    with jax.default_device(jax.devices("cpu")[0]):
        yield file_cache


def test_an_entry_that_cannot_be_loaded_is_replaced(cache):
    arguments = (np.uint32(0),)
    call = programs.Program(to_uniform).bind(*arguments)
    cache.put(call.shared.entry.key, b"not an executable")
    assert call.load()(*arguments) == 2.0**-33
    assert call.shared.entry.load(arguments)(*arguments) == 2.0**-33


def compute_key(cache, signature, device=None):
    entry = find_entry(cache, device or jax.devices("cpu")[0], signature)
    return entry and entry.key


def test_the_key_depends_on_settings_client_and_static_values(cache, monkeypatch):
    keys = [compute_key(cache, x) for x in (1, 1.0, True, "1", (1,), np.float32(1))]
    assert compute_key(cache, 1) == keys[0]
    with jax.enable_x64(not jax.enable_x64.value):
        keys.append(compute_key(cache, 1))
    with acojax.one_core():
        keys.append(compute_key(cache, 1, jax.default_device.value))
    keys += [compute_key(cache, jax.tree.structure(x)) for x in (acojax.ea(), acojax.rls())]
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    keys.append(compute_key(cache, 1))
    assert None not in keys
    assert len(set(keys)) == len(keys)


def test_user_code_has_a_key_only_as_a_complete_snapshot(cache):
    @acojax.pytree
    class Custom:
        value: int

    def compute_snapshot_key(function):
        snapshot = snapshot_function(function, jax.ShapeDtypeStruct((3,), np.float32))
        return compute_key(cache, jax.tree.structure(snapshot))

    def call_back(x):
        return jax.pure_callback(np.sum, jax.ShapeDtypeStruct((), np.float32), x)

    assert compute_key(cache, jax.tree.structure(Custom(1))) is None
    assert compute_key(cache, acojax.ant_system(daemon=lambda _, state: state)) is None
    assert compute_snapshot_key(call_back) is None
    keys = [compute_snapshot_key(lambda x, y=y: jnp.sum(x * y)) for y in (2, 2, 3)]
    assert None is not keys[0] == keys[1] != keys[2]


def test_a_program_that_calls_a_library_is_not_stored_whole(cache):
    lowered = jax.jit(jnp.linalg.cholesky).lower(np.eye(3, dtype=np.float32))
    programs._SharedExecutable(find_entry(cache, jax.devices("cpu")[0], "cholesky")).compile(
        lowered
    )
    assert not list(cache.directory.iterdir())


@pytest.mark.parametrize("mode", ["jvp", "vjp"])
def test_a_derivative_rule_is_part_of_the_key(cache, mode):
    def create_structure(slope):
        if mode == "jvp":
            function = jax.custom_jvp(lambda x: x.sum())
            function.defjvp(lambda x, tangents: (x[0].sum(), slope * tangents[0].sum()))
        else:
            function = jax.custom_vjp(lambda x: x.sum())
            function.defvjp(lambda x: (x.sum(), x), lambda x, y: (slope * y * jnp.ones_like(x),))
        return jax.tree.structure(snapshot_function(function, jax.ShapeDtypeStruct([3], "float32")))

    first, same, edited = map(create_structure, (1.0, 1.0, -1.0))
    assert first == same != edited
    assert compute_key(cache, first) == compute_key(cache, same) != compute_key(cache, edited)
