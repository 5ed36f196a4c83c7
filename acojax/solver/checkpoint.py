"""The checkpoint file of `solve`. `docs/reference/solve.md` describes the format."""

import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from acojax.engine.cost_problem import CostProblem
from acojax.engine.iterative import CoolingState, Iterative
from acojax.engine.sampler import Sampler
from acojax.solver.incumbent import Incumbent
from acojax.storage import (
    FORMAT_VERSION,
    TreeSerialiser,
    check_format_version,
    compute_digest,
    read_arrays,
    write_arrays,
)

_MAX_COST_DRIFT = 1e-4  # Relative; a larger change of the stored solution's cost is an error.
_FLOAT32_ROUNDING, _FLOAT64_ROUNDING = 1e-6, 1e-14  # Relative, between two machines or versions.

# A state's field is stored under its name, unless format 1 has another for it.
_STORED_NAMES = {
    "search_count": "searches",
    "previous_round_best": "settled",
    "stagnant_round_count": "fruitless",
}
_COLONY_SERIALISER = TreeSerialiser("colony/", _STORED_NAMES)


class Checkpoint:
    """Another problem's file is rejected. With other settings, only its best solution is used.

    Attributes:
        settings: The result of `compute_settings_digest` for this search, or "" until it is known.
    """

    def __init__(self, path: Path, problem: CostProblem) -> None:
        self._path, self._problem, self.settings = path, problem, ""
        self._fingerprint = problem.compute_fingerprint()
        self._stored = self._read() if path.exists() else {}
        stored = self._stored.get("problem", self._fingerprint)
        if stored != self._fingerprint and stored != problem.get_fingerprint_of_version_0_1():
            raise ValueError(f"{path} is the checkpoint of another problem: choose another file")

    def load_incumbent(self) -> Incumbent:
        """Return the stored best solution and history, with the solution's cost re-evaluated."""
        if "best" not in self._stored:
            return Incumbent()
        best, improvements = self._stored["best"], self._stored["improvements"].tolist()
        stored_cost = improvements[-1][-1] if improvements else math.inf
        cost = self._problem.evaluate_on_host(best)
        if float(cost) != stored_cost:
            self._check_cost_drift(cost, stored_cost, [row[-1] for row in improvements])
            # The earlier solutions are not stored, so an edit invalidates their rows.
            is_rounding = _is_rounding(stored_cost, cost, not self._problem.has_host_cost)
            rows = [row for row in improvements[:-1] if is_rounding and row[-1] > cost]
            last_row = improvements[-1] if improvements else (0, 0, cost)
            improvements = rows + [(*last_row[:2], cost)] * (cost < math.inf)
        return Incumbent(best, cost, 0, float(self._stored["seconds"]), improvements)

    def load_progress(self) -> tuple[int, CoolingState]:
        """Return the iteration count of each colony, and the cooling schedule."""
        if not self._can_restore_colonies:
            return 0, CoolingState()
        return int(self._stored["iterations"]), CoolingState(*self._stored["cooling"].tolist())

    def load_states(
        self, algorithm: Iterative, initial_states: list[Any], evaluate: Callable[[Any], Any]
    ) -> list[Any]:
        """Return the stored colonies in the dtypes of `initial_states`, or else `initial_states`.

        Where a stored cost may be outdated, it is replaced with `evaluate(solution)`.
        """
        if not self._can_restore_colonies:
            return initial_states
        # The fingerprint covers a built-in cost, but not user-defined code.
        needs_rescoring = self._problem.has_host_cost or not self._problem.is_fusible

        def convert_leaf(stored: np.ndarray, template: Any) -> np.ndarray:
            nonlocal needs_rescoring
            if stored.dtype != template.dtype and template.dtype.kind == "f":
                needs_rescoring = True
                return _convert_costs(stored, template.dtype)
            return stored.astype(template.dtype, copy=False)

        template = [algorithm.get_checkpoint_state(self._problem, x) for x in initial_states]
        try:
            states = _COLONY_SERIALISER.deserialise(self._stored, template, convert_leaf)
        except KeyError as error:
            raise ValueError(f"{self._path} is damaged: it lacks {error.args[0]}") from None
        states = [*map(partial(algorithm.restore_state, self._problem), states, initial_states)]
        return _rescore_states(algorithm, states, evaluate) if needs_rescoring else states

    def write(self, incumbent: Incumbent, cooling: CoolingState, states: list[Any]) -> None:
        """Write `incumbent` and `states`. Stored colonies are kept until `states` have iterated."""
        iterations = int(states[0].iteration) if states else 0
        arrays: dict[str, Any] = {"format": FORMAT_VERSION}
        arrays |= {"problem": self._fingerprint, "settings": self.settings}
        if self._has_colonies and not iterations:
            if np.array_equal(incumbent.improvements, self._stored.get("improvements", [])):
                return
            arrays = dict(self._stored)
        elif states:
            arrays["cooling"] = np.array(cooling, float)
            arrays |= _COLONY_SERIALISER.serialise(states)
            arrays["iterations"] = iterations
        if incumbent.solution is not None:
            arrays |= {"best": incumbent.solution, "seconds": incumbent.seconds}
            arrays["improvements"] = np.array(incumbent.improvements, float)
            arrays.setdefault("iterations", 0)
        write_arrays(self._path, arrays)
        self._stored = arrays

    @property
    def _has_colonies(self) -> bool:
        """A file that was written before the colonies started has none."""
        prefix = _COLONY_SERIALISER.prefix
        return "cooling" in self._stored and any(key.startswith(prefix) for key in self._stored)

    @property
    def _can_restore_colonies(self) -> bool:
        return self._has_colonies and self._stored["settings"] == self.settings

    def _check_cost_drift(self, cost: float, stored_cost: float, history: list[float]) -> None:
        """Raise a `ValueError` if `cost` shows an edited cost function. No fingerprint does."""
        problem, tolerance = self._problem, _FLOAT32_ROUNDING * max(map(abs, history), default=0)
        if math.isclose(stored_cost, cost, rel_tol=_MAX_COST_DRIFT, abs_tol=tolerance):
            return
        if problem.has_host_cost and problem.evaluate_on_host(self._stored["best"]) != cost:
            return  # The cost function is stochastic.
        raise ValueError(
            f"{self._path} is the checkpoint of another problem, or the cost function was edited: "
            f"its best solution had the value {problem.apply_sign(stored_cost):.15g} and now has "
            f"{problem.apply_sign(cost):.15g}; choose another file"
        )

    def _read(self) -> dict[str, Any]:
        try:
            stored = read_arrays(self._path)
            version, _ = int(stored["format"]), stored["problem"]
        except (TypeError, ValueError, KeyError):
            raise ValueError(f"{self._path} is not a checkpoint, or is damaged") from None
        check_format_version(self._path, version)
        return stored


def compute_settings_digest(sampler: Sampler, key: np.ndarray, colony_count: int) -> str:
    """Digest everything that determines a search, other than the problem and the budget."""
    text = re.sub(" at 0x[0-9a-fA-F]+", "", str(jax.tree.structure(sampler.algorithm)))
    text += "" if sampler.is_builtin else sampler.compute_code_digest()
    code = np.frombuffer(text.encode(), np.uint8)
    return compute_digest([sampler.algorithm, key, colony_count, code])


def _rescore_states(algorithm: Iterative, states: list[Any], evaluate: Any) -> list[Any]:
    """Replace each finite cost in `states`, calling `evaluate` once for each distinct solution."""
    known_costs: dict[bytes, Any] = {}

    def rescore_solution(solution: Any, stored_cost: Any) -> Any:
        if not np.isfinite(stored_cost):  # It may mark an empty slot.
            return stored_cost
        if (key := solution.tobytes()) not in known_costs:
            known_costs[key] = evaluate(solution)
        return _convert_costs(known_costs[key], stored_cost.dtype)

    return [algorithm.rescore(state, rescore_solution) for state in states]


def _convert_costs(costs: Any, dtype: Any) -> np.ndarray:
    """Convert `costs` to `dtype`, in which a finite cost stays finite."""
    costs, maximum = np.array(costs, float), np.finfo(dtype).max
    return np.where(np.isinf(costs), costs, costs.clip(-maximum, maximum)).astype(dtype)


def _is_rounding(stored_cost: float, cost: float, may_be_float32: bool) -> bool:
    """Return whether `stored_cost` is no integer, and differs from `cost` only by rounding."""
    if not stored_cost % 1 > 0:
        return False
    is_float32 = may_be_float32 and float(np.float32(stored_cost)) == stored_cost
    tolerance = _FLOAT32_ROUNDING if is_float32 else _FLOAT64_ROUNDING
    return math.isclose(stored_cost, cost, rel_tol=tolerance)
