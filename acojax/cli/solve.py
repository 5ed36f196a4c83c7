"""The command `acojax solve`: load a problem, search, and report the best solution."""

import json
import os
import signal
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn

import acojax
from acojax.cli.arguments import (
    COLONY_FLAGS,
    INSTANCE_FLAGS,
    check_output_paths,
    get_set_flags,
    parse_solve_parameters,
)
from acojax.cli.instances import TEXT_FLAGS, detect_problem_type, read_problem
from acojax.cli.program import Parser
from acojax.cli.registry import COLONIES, HYBRIDS, PROBLEM_TYPES, TOUR_CONSTRAINTS, ProblemType
from acojax.cli.solutions import SolutionFormat, format_number, get_instance, get_solution_format
from acojax.cli.warm_cache import start_warming
from acojax.formats.source import get_source_path, is_workbook, split_path_number
from acojax.problems.base import call_with_draft_subscriber
from acojax.runtime.chunking import DeadlineExceeded, wait_for_results, wait_until_done
from acojax.runtime.workers import start_thread
from acojax.solver.solve import solve_without_search

_PROBLEM_FLAGS = (*TEXT_FLAGS, *TOUR_CONSTRAINTS, *INSTANCE_FLAGS)
_UNSUPPORTED_SUFFIXES = {".tsv", ".xls", ".xlsx", ".ods", ".json"}
_MAX_TERMINAL_ITEMS = 200  # This limits both the lines and the tokens per line.
_TRUNCATION_NOTE = "... (use --out or --json for the complete solution)"
# The time that `--seconds` reserves for the output, as a constant and per variable.
_EXIT_SECONDS, _PRINT_SECONDS_PER_VARIABLE, _CSV_SECONDS_PER_VARIABLE = 0.3, 1.5e-6, 6e-6
_PLOT_SECONDS, _PLOT_SECONDS_PER_VARIABLE = 1.5, 1e-6
_TIMEOUT_NOTE = (
    "The time limit expired before the first iteration, so this is an initial or stored solution. "
    "Allow more --seconds: loading, compiling and a large instance's first ants each take several."
)
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def run_command(flags: Namespace) -> NoReturn:
    problem_type = select_problem_type(flags)
    solution_format = get_solution_format(problem_type)
    if flags.plot is True:
        flags.plot = Path(f"{solution_format.noun}.png")
        check_output_paths(flags)
    if flags.out:
        _check_suffix(flags.out, solution_format)
    get_deadline = partial(_compute_search_deadline, flags, solution_format.layout_seconds)
    problem, result = load_problem(flags, problem_type, get_deadline)
    algorithm = build_algorithm(flags, problem_type, problem)
    errors: list[BaseException] = []
    is_prepared = result is None
    if result is None:
        has_deadline = flags.seconds is not None
        seconds = max(0, get_deadline(problem) - time.monotonic()) if has_deadline else None
        result, errors = _run_search(flags, problem, algorithm, seconds)

    # From here on, a signal could only lose the result.
    _set_stop_handler(signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.setswitchinterval(1e-4)  # An abandoned thread must not hold the GIL for long.
    steps: list[Callable[[], None]] = []
    if flags.out and result.feasible:
        steps.append(partial(solution_format.save, flags.out, problem, result))
    steps.append(partial(_print_status, flags, problem, result, has_failed=bool(errors)))
    steps.append(partial(_print_with_fallback, flags, problem_type, problem, result))
    if flags.plot:
        steps.append(partial(_save_plot, flags.plot, problem, result))
    if (
        is_prepared
        and not errors
        and result.engine == "walk"
        and _has_timed_out(flags, problem, result)
    ):
        steps.append(partial(start_warming, problem, algorithm, bool(flags.checkpoint)))
    for step in steps:
        try:
            step()
        except (Exception, KeyboardInterrupt) as error:
            errors.append(error)
    statuses = [*map(_report_error, errors), 0 if result.feasible else 1]
    os._exit(statuses[0])  # A normal exit would wait for an abandoned thread.


def select_problem_type(flags: Namespace) -> ProblemType:
    """Return the problem type, and reject the flags that do not apply to it."""
    name = flags.problem or (flags.file and detect_problem_type(flags.file)) or "tsp"
    for flag in get_set_flags(flags, *_PROBLEM_FLAGS, "random"):
        owners = [key for key, entry in PROBLEM_TYPES.items() if flag in entry.get_flags()]
        if name not in owners:
            message = f"--{flag} does not apply to {name}, only to --problem={'|'.join(owners)}"
            raise ValueError(message)
        if flags.file and flag in PROBLEM_TYPES[name].generator_parameters:
            raise ValueError(f"--{flag} is for --random, and does not apply to a file")
    return PROBLEM_TYPES[name]


def load_problem(
    flags: Namespace, problem_type: ProblemType, get_deadline: Callable[[Any], float]
) -> tuple[Any, acojax.Solution | None]:
    """Return the problem and None, or a draft and its result if preprocessing times out.

    `get_deadline(draft)` returns the `time.monotonic()` value at which it does.
    """
    build = partial(build_problem, flags, problem_type)
    if flags.seconds is None:
        return build(), None
    name = next(name for name, other in PROBLEM_TYPES.items() if other is problem_type)
    draft_future: Future[Any] = Future()
    build_with_draft = partial(call_with_draft_subscriber, build, name, draft_future.set_result)
    problem_future = start_thread(build_with_draft, daemon=True)
    wait_until_done([draft_future, problem_future], return_when=FIRST_COMPLETED)
    if problem_future.done():
        return problem_future.result(), None
    draft = draft_future.result()
    result = solve_without_search(draft, flags.checkpoint)
    try:
        # `solve` would begin by repeating the line above.
        return wait_for_results([problem_future], get_deadline(draft) - result.seconds)[0], None
    except DeadlineExceeded:
        return draft, result


def build_problem(flags: Namespace, problem_type: ProblemType) -> Any:
    """Read or generate the problem, with its warm start if there is one."""
    options = get_set_flags(flags, *_PROBLEM_FLAGS, "optimum")
    options |= _split_parameters(flags, problem_type)[0]
    if flags.random is None or problem_type.generator is None:
        create = partial(read_problem, problem_type, flags.file, **options)
    else:
        options |= {"name": "random cities"} if problem_type is PROBLEM_TYPES["tsp"] else {}
        create = partial(resolve_name(problem_type.generator), flags.random, flags.seed, **options)
    solution_format = get_solution_format(problem_type)
    try:
        if (path := flags.warm_start) is None:
            return create()
        if path.suffix.lower() in (".csv", ".tsv") or is_workbook(path) or not solution_format.read:
            load_instance = partial(_parse_file, flags, problem_type)
            arguments = (path, load_instance) if solution_format.get_names else (path,)
            return create(warm_start=solution_format.read_table(*arguments))
        return create(warm_start=solution_format.read(path, create))
    except ValueError as error:
        is_file_error = flags.file and str(error).startswith(str(flags.file))
        if is_file_error and not flags.problem and not detect_problem_type(flags.file):
            others = "|".join(name for name in PROBLEM_TYPES if name != "tsp")
            raise ValueError(f"specify --problem={others} unless this is a TSP: {error}") from None
        raise


def build_algorithm(flags: Namespace, problem_type: ProblemType, problem: Any) -> Any:
    """Return the problem's default algorithm, or the requested colony in the requested hybrid."""
    hybrid_settings = get_set_flags(flags, "width")
    hybrid = flags.hybrid or ("beam" if hybrid_settings else None)
    hybrid_parameters = HYBRIDS[hybrid or "none"].get_parameters()
    if hybrid_settings.keys() - hybrid_parameters:
        raise ValueError(f"--width is the beam width, and does not apply to --hybrid={hybrid}")
    settings = get_set_flags(flags, *COLONY_FLAGS)
    if "local_search" in flags:  # Its value is None for --local_search=none.
        settings["local_search"] = flags.local_search
    for name, value in _split_parameters(flags, problem_type)[1].items():
        (hybrid_settings if name in hybrid_parameters else settings)[name] = value
    if flags.algorithm:
        parameters = COLONIES[flags.algorithm].get_parameters()
        if unknown := next((name for name in settings if name not in parameters), None):
            flag = f"--{unknown}" if unknown in flags else f"--parameter {unknown}"
            raise ValueError(f"{flag} does not apply to {flags.algorithm}")
        if "local_search" in parameters and problem.local_searches:
            settings.setdefault("local_search", problem.local_searches[-1])
        colony = COLONIES[flags.algorithm](**settings)
    else:
        colony = problem.recommended(**settings)
        if not hybrid or (colony.name.startswith(f"{hybrid}-") and not hybrid_settings):
            return colony  # It keeps the hybrid settings that suit the problem.
        if hasattr(problem, "plain_colony"):
            colony = problem.plain_colony(**settings)
    return HYBRIDS[hybrid or "none"](colony, **hybrid_settings)


def print_result(
    problem_type: ProblemType, problem: Any, result: acojax.Solution, as_json: bool, seconds: float
) -> None:
    solution_format, instance = get_solution_format(problem_type), get_instance(problem)
    seconds = round(seconds, 3)
    if as_json:
        output = {"cost": result.cost if result.feasible else None, "solution": result.solution}
        output |= {"feasible": result.feasible, "iterations": result.iterations, "seconds": seconds}
        output["engine"] = result.engine
        get_names = None if result.solution is None else solution_format.get_names
        if get_names and (names := get_names(instance, result.solution)):
            output["names"] = names
        print(json.dumps(output, default=lambda array: array.tolist()))
        return
    size = f"{instance.n:,} {problem_type.item_name}"
    details = f"{size}, {result.iterations:,} iterations, {seconds:.1f} s"
    if not result.feasible:
        print(f"{problem.name}: found no feasible {solution_format.noun} ({details})")
        if not problem.obstacle:
            hint = "If there is a solution, more --seconds or another --seed may find it."
            print(hint, file=sys.stderr)
        return
    measure = "cost" if problem.minimises else "profit"
    print(f"{problem.name}: {measure} {format_number(result.cost)} ({details})")
    lines = solution_format.format_lines(instance, result.solution)
    for tokens in _truncate_on_terminal(lines, [_TRUNCATION_NOTE]):
        print(" ".join(_truncate_on_terminal(tokens, _TRUNCATION_NOTE)))


def _truncate_on_terminal(items: list[Any], note: Any) -> list[Any]:
    is_too_long = len(items) > _MAX_TERMINAL_ITEMS and sys.stdout.isatty()
    return [*items[:_MAX_TERMINAL_ITEMS], note] if is_too_long else items


def _split_parameters(flags: Namespace, problem_type: ProblemType) -> tuple[Any, Any]:
    """Return the values of `--parameter` for the problem, and those for the algorithm."""
    values = parse_solve_parameters(flags)
    names = problem_type.parameters + (problem_type.generator_parameters if flags.random else ())
    return {name: values.pop(name) for name in names if name in values}, values


def _parse_file(flags: Namespace, problem_type: ProblemType) -> dict[str, Any]:
    """Parse the instance file without building the problem. A pipe can be read only once."""
    if not (flags.file and problem_type.parser and split_path_number(flags.file)[0].is_file()):
        return {}
    parse = resolve_name(problem_type.parser)
    return parse(get_source_path(flags.file), **get_set_flags(flags, "table"))


def _check_suffix(path: Path, solution_format: SolutionFormat) -> None:
    """Reject another format's suffix. Unknown suffixes get the standard format, if there is one."""
    supported, suffix = dict.fromkeys([".csv", solution_format.suffix]), path.suffix.lower()
    known = _UNSUPPORTED_SUFFIXES | {get_solution_format(x).suffix for x in PROBLEM_TYPES.values()}
    if suffix not in supported and (suffix in known or solution_format.write is None):
        raise ValueError(f"--out writes {' or '.join(supported)} for this problem, not {path}")


def _run_search(
    flags: Namespace, problem: Any, algorithm: Any, seconds: float | None
) -> tuple[acojax.Solution, list[BaseException]]:
    """Return the result, and the exception that ended the search if there was one."""
    options = get_set_flags(flags, "iterations", "seed", "engine", "checkpoint")
    _set_stop_handler(_interrupt_once)
    try:
        return acojax.solve(problem, algorithm, seconds=seconds, **options, progress=True), []
    except Exception as error:
        result = vars(error).get("partial_result")
        if result is None or not (result.iterations or isinstance(error, OSError)):
            raise
        return result, [error]


def _compute_search_deadline(flags: Namespace, layout_seconds: float, problem: Any) -> float:
    """Return the end of `--seconds`, minus the time that the output takes."""
    size = max(problem.n, get_instance(problem).n)
    reserve = _EXIT_SECONDS + size * _PRINT_SECONDS_PER_VARIABLE
    if flags.out:
        is_csv = flags.out.suffix.lower() == ".csv"
        reserve += size * (_CSV_SECONDS_PER_VARIABLE if is_csv else _PRINT_SECONDS_PER_VARIABLE)
    if flags.plot:
        reserve += _PLOT_SECONDS + size * (_PLOT_SECONDS_PER_VARIABLE + layout_seconds)
    return flags.start_time + flags.seconds - reserve


def _set_stop_handler(handler: Any) -> None:
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # `nohup` ignores SIGHUP.
            signal.signal(number, handler)


def _interrupt_once(*_: Any) -> NoReturn:
    """Act as Ctrl-C. A scheduler may repeat its signal, which must not abort the last write."""
    _set_stop_handler(signal.SIG_IGN)
    raise KeyboardInterrupt


def _has_timed_out(flags: Namespace, problem: Any, result: acojax.Solution) -> bool:
    """Return whether `--seconds` expired before the first iteration of this command."""
    has_other_cause = result.interrupted or problem.obstacle or problem.reaches_target(result.cost)
    has_searched = result.iterations > result.resumed_iterations
    return flags.seconds is not None and not has_searched and not has_other_cause


def _print_status(
    flags: Namespace, problem: Any, result: acojax.Solution, has_failed: bool
) -> None:
    if result.interrupted:
        print("Interrupted: this is the best solution so far.", file=sys.stderr)
    elif problem.obstacle:
        print(f"There is no feasible solution: {problem.obstacle}.", file=sys.stderr)
    elif not has_failed and _has_timed_out(flags, problem, result):
        print(_TIMEOUT_NOTE, file=sys.stderr)
    if flags.out and not result.feasible:
        print(f"With no feasible solution, {flags.out} was not written.", file=sys.stderr)


def _print_with_fallback(
    flags: Namespace, problem_type: ProblemType, problem: Any, result: acojax.Solution
) -> None:
    """Print the result to stdout. If that fails, print it to stderr."""
    arguments = problem_type, problem, result, flags.json, time.monotonic() - flags.start_time
    try:
        print_result(*arguments)
        sys.stdout.flush()
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # A closed pipe needs no further output.
            with redirect_stdout(sys.stderr):
                print_result(*arguments)
        raise OSError(error.errno, error.strerror, "the standard output") from error


def _save_plot(path: Path, problem: Any, result: acojax.Solution) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The result has been written.
    acojax.save_solution_plot(problem, result, path)


def _report_error(error: BaseException) -> int:
    """Print `error` as `main` would, and return the exit status."""
    with suppress(OSError):  # stderr may be closed too.
        try:
            with Parser().report_errors():
                raise error
        except SystemExit as exit_request:
            return int(exit_request.code or 0)
        except Exception:
            traceback.print_exception(error)
    return 2
