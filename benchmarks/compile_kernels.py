"""Compile every kernel for sm_80 and sm_90 without a GPU. It fails if one spills registers."""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import acojax
from acojax.bits.kernel import LAYOUTS
from acojax.engine.counter import WideCounter
from acojax.engine.loops import Carry
from acojax.engine.persistent import advance_run
from acojax.engine.sampler import Interval
from acojax.kernels.self_test import SELF_TEST_INPUT, launch_self_test
from acojax.sweeps.plan import build_cells, build_plan
from acojax.sweeps.programs import Bundle, build_reader, bundle_groups, launch_chunks
from benchmarks import machine_code
from experiments.single_ant import paper

_GENERATOR_OPCODE, _SHUFFLE_OPCODE = "SHF.L.W", "SHFL"


class Case(NamedTuple):
    name: str
    function: Any
    arguments: tuple[Any, ...]
    loop_opcode: str | None = None
    """An instruction of the loop to count, or None if the kernel has several such loops."""


def build_bundle(algorithms: Any, problems: Any, indicators: bool, history: bool) -> Bundle:
    cells = build_cells(algorithms, problems, "kernel", is_batched=True)
    plan = build_plan(cells, 64, 0, paper.T_MAX, indicators, history)
    [bundle] = bundle_groups(plan.build_groups(acojax.placement("kernel")))
    return bundle


def build_bit_case(name: str, algorithms: Any, problems: Any, is_recording: bool = False) -> Case:
    """If `is_recording`, the kernel has indicators and a history."""
    groups = build_bundle(algorithms, problems, is_recording, is_recording).groups
    launch = partial(launch_chunks, tuple(group.options for group in groups))
    chunks = jax.eval_shape(lambda x: x, [group.get_chunk_types() for group in groups])
    name += ", recording" * is_recording
    return Case(name, launch, (chunks,), _GENERATOR_OPCODE if len(groups) == 1 else None)


def build_tour_case(name: str, colony: Any, problem: Any) -> Case:
    sampler = colony.find_kernel(problem)

    def construct_tours(sampler: Any, state: Any) -> Any:
        construction = sampler.get_colony().construction
        ants = np.arange(construction.ants, dtype=np.int32)
        return construction.build_solutions(sampler.problem, state, ants, False)

    state, _ = jax.eval_shape(type(sampler).start, sampler, acojax.run_key(0, 0))
    types = jax.eval_shape(lambda x: x, sampler), state
    return Case(name, construct_tours, types, _SHUFFLE_OPCODE)


def generate_cases() -> Iterator[Case]:
    """Yield each algorithm, function and layout at least once, and the largest combinations."""
    yield Case("self-test", launch_self_test, (SELF_TEST_INPUT,))
    random, mmas, onemax = np.random.default_rng(0), acojax.mmas(0.1), acojax.onemax(1000)
    yield build_bit_case("mmas, onemax 1000", mmas, onemax)
    yield build_bit_case("mmas, onemax 1000", mmas, onemax, is_recording=True)
    for n in (x.thread_count * x.bits_per_thread for x in LAYOUTS):
        yield build_bit_case(f"1ant, linear {n}", acojax.one_ant(0.1), acojax.random_linear(n))
    float64_weights = acojax.linear(random.random(4096))
    for name, algorithm, problem in [
        ("strict mmas", acojax.mmas(0.1, strict=True), acojax.leading_ones(200)),
        ("strict 1ant", acojax.one_ant(0.1, strict=True), acojax.needle(20)),
        ("mmas, log schedule", acojax.mmas(0.1, schedule="log"), acojax.plateau(100, 3)),
        ("mmas, sqrt schedule", acojax.mmas(0.1, schedule="sqrt"), acojax.binary_value(100)),
        ("ea", acojax.ea(), acojax.jump(1000, 3)),
        ("rls", acojax.rls(), acojax.cliff(1000, 3)),
        ("cga", acojax.cga(100), onemax),
        ("cga", acojax.cga(100), acojax.leading_ones(4096)),
        ("cga", acojax.cga(100), acojax.random_linear(4096)),
        ("mmas, float64 weights", mmas, float64_weights),
    ]:
        yield build_bit_case(f"{name}, {problem.name} {problem.n}", algorithm, problem, True)
    yield build_bit_case("Table 3", mmas, paper.PROBLEMS.values(), is_recording=True)

    [group] = build_bundle(mmas, onemax, indicators=True, history=False).groups
    *_, records = Bundle((group,)).bind_launch().get_output_types()[0]
    arguments = jax.eval_shape(lambda *x: x, group.sampler, group.get_state_types(), records)
    yield Case("indicator sums", build_reader(16).jitted, arguments)

    run = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), group.get_state_types()
    )
    times = WideCounter.from_integer(np.arange(64))
    carry = Carry(run.progress, run.metrics, jax.numpy.bool_(False))
    arguments = jax.eval_shape(lambda *x: x, group.sampler, carry, Interval(times, times))
    yield Case("mmas, onemax 1000, trace", partial(advance_run, record_capacity=64), arguments)

    for size in (1002, 4096):
        colony = acojax.max_min_ant_system(candidates=32)
        yield build_tour_case(f"tours, {size}", colony, acojax.tsp(random.random((size, 2))))
    constrained = acojax.tsp(random.random((100, 2)), fixed_edges=[(0, 1)])
    yield build_tour_case("tours, 100, q0, fixed edges", acojax.ant_system(q0=0.5), constrained)


def report_architecture(architecture: str, pattern: str) -> bool:
    """Print a row for each kernel whose name contains `pattern`. Return whether none spills."""
    device, spilled_bytes = machine_code.create_compile_only_device(architecture), 0
    print(f"{architecture:52} registers  spilled bytes  instructions  with all branches  seconds")
    for case in (x for x in generate_cases() if pattern in x.name):
        code = machine_code.compile_kernel(device, case.function, *case.arguments)
        instruction_count: Any = ""
        total_count: Any = ""
        if case.loop_opcode:
            inner, *_, outer = code.find_loops(case.loop_opcode) * 2
            instruction_count, total_count = (x.last - x.first + 1 for x in (inner, outer))
            if case.loop_opcode == _SHUFFLE_OPCODE:
                instruction_count, total_count = code.count_shortest_path(inner), instruction_count
        spilled_bytes += code.spilled_bytes
        print(
            f"{case.name:52} {code.register_count:9} {code.spilled_bytes:14} "
            f"{instruction_count:13} {total_count:18} {code.compile_seconds:8.1f}",
            flush=True,
        )
    return not spilled_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", choices=machine_code.DEVICE_KINDS, help="default: all")
    parser.add_argument("--only", default="", help="the kernels whose names contain this text")
    flags = parser.parse_args()
    if flags.architecture:
        jax.config.update("jax_platforms", "cpu")
        sys.exit(0 if report_architecture(flags.architecture, flags.only) else "a kernel spills")
    for architecture in machine_code.DEVICE_KINDS:
        command = ["-m", __spec__.name, f"--architecture={architecture}", f"--only={flags.only}"]
        if subprocess.run([sys.executable, *command], check=False).returncode:
            sys.exit(1)


if __name__ == "__main__":
    main()
