"""The private and experimental JAX API still has the effect that acojax relies on."""

import sys

import jax
import numpy as np
import pytest

import acojax
from acojax.backend import compat
from tests.support.devices import needs_cpu
from tests.support.processes import run_python

MAX_FUSED_OPERATIONS = 200
pytestmark = pytest.mark.filterwarnings("ignore:builtin type event_stats")


def count_dispatched_operations(function, directory):
    """Return how many HLO operations XLA's runtime executes separately in `function()`."""
    function()  # Compile outside the profile.
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(directory, profiler_options=options):
        function()
    [path] = directory.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    events = (event for plane in planes for line in plane.lines for event in line.events)
    return sum("hlo_op" in dict(event.stats) for event in events)


def run_bit_sweep(n, t_max):
    rows = acojax.sweep(acojax.mmas(0.1), acojax.needle(n), runs=1, t_max=t_max)
    assert rows["T"].tolist() == [t_max]


@needs_cpu
def test_the_cpu_loop_runs_as_one_function(tmp_path, monkeypatch):
    fused = count_dispatched_operations(lambda: run_bit_sweep(50, 2000), tmp_path / "fused")
    assert 0 < fused < MAX_FUSED_OPERATIONS
    # As a control, compile without the hint, for a size that no other test uses.
    monkeypatch.setattr("acojax.backend.primitives.mark_call_as_fused", lambda results: results)
    unfused = count_dispatched_operations(lambda: run_bit_sweep(53, 10), tmp_path / "unfused")
    assert unfused > MAX_FUSED_OPERATIONS


@pytest.mark.slow
@needs_cpu
def test_a_loop_over_several_large_arrays_runs_as_one_function(tmp_path):
    """XLA does not fuse such a loop on a client with several threads."""
    problem = acojax.tsp(np.random.default_rng(0).random((400, 2)))
    colony = acojax.ant_system(ants=10)
    step_count = 10 * problem.n  # The steps of the ants in one iteration.

    def solve():
        assert acojax.solve(problem, colony, iterations=1).feasible

    baseline = count_dispatched_operations(
        lambda: acojax.solve(problem, colony, iterations=0), tmp_path / "start"
    )
    assert count_dispatched_operations(solve, tmp_path / "solve") - baseline < step_count / 10


def test_the_default_cpu_replaces_a_missing_private_client(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxlib.xla_client", None)
    assert compat.create_single_thread_device() == jax.devices("cpu")[0]


@needs_cpu
def test_a_run_is_the_same_without_the_private_api(tmp_path):
    code = """
import sys, jax, acojax
jax.devices()
del sys.modules["jaxlib.xla_client"].make_cpu_client
sys.modules["jax.experimental.xla_metadata"] = None
print(acojax.run(acojax.mmas(0.1), acojax.onemax(20)).T)
"""
    process = run_python(tmp_path, "-c", code)
    assert int(process.stdout) == acojax.run(acojax.mmas(0.1), acojax.onemax(20)).T, process.stderr


@pytest.mark.parametrize("can_alias", [True, False])
def test_compiled_code_reads_the_current_values_of_a_shared_vector(can_alias, monkeypatch):
    if not can_alias:
        device_put = jax.device_put
        monkeypatch.setattr(jax, "device_put", lambda x, device, **_: device_put(x.copy(), device))
    with jax.enable_x64():
        vector, argument = compat.allocate_shared_vector(3, jax.devices("cpu")[0])
        assert isinstance(argument, jax.Array) == can_alias
        negate = jax.jit(lambda x: -x)
        for value in (0.1, 1e300):
            vector[:] = value
            assert negate(argument).tolist() == [-value] * 3
