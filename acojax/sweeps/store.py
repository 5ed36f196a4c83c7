"""The results of a sweep, in memory or in a directory. `docs/reference/sweep.md` has the format."""

import json
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from acojax.engine.random import key_to_integer
from acojax.storage import (
    DIRECTORY_LOCK_NAME,
    FORMAT_VERSION,
    TEMPORARY_SUFFIX,
    Arrays,
    acquire_lock,
    check_format_version,
    read_arrays,
    write_arrays,
    write_atomically,
)
from acojax.sweeps.batch import STATE_SERIALISER, extract_finished_columns
from acojax.sweeps.programs import Group
from acojax.table import Table
from acojax.version import VERSION

_UNPADDED_LAYOUT_LENGTH = 3
_HEADER_NAME = "sweep.json"
_COLUMN_ORDER = ["T", "solved", "f_max", "cost", "mm", "P", "nu"]
_COLUMN_ORDER += ["P_estimate", "P_estimate_se", "accepted"]
_WRITE_INTERVAL_SECONDS = 1.0
_MIN_PART_BYTES = 2**20  # A smaller part is rewritten with the next rows, so that files stay few.


def load(folder: str | PathLike[str]) -> Table:
    """Read the finished rows of a stored sweep, even while it runs.

    Args:
        folder: The `out` directory of `sweep`.

    Returns:
        A `Table` with the columns that `sweep` returns.
    """
    configuration = _read_header(Path(folder))["configuration"]
    labels, run_count = [cell["labels"] for cell in configuration["cells"]], configuration["runs"]
    store = DirectoryStore(Path(folder), len(labels) * run_count)
    return store.build_table(labels, run_count, configuration["seed"])


class ResultStore:
    """Finished rows in memory. `DirectoryStore` implements the methods that do nothing here."""

    def __init__(self, row_count: int) -> None:
        self.is_finished = np.zeros(row_count, bool)
        self._parts: list[Arrays] = []
        self._paused_parts: dict[int, Arrays] = {}  # The finished runs of each paused batch.

    def add_finished(self, part: Arrays) -> None:
        self._paused_parts.pop(part["rows"][0], None)
        self._parts.append(part)
        self.is_finished[part["rows"]] = True

    def add_paused(self, group: Group, arrays: Arrays) -> None:
        if part := extract_finished_columns(group, arrays):
            self._paused_parts[arrays["rows"][0]] = part

    def read_paused(self, group: Group) -> Iterator[Arrays]:
        return iter(())

    def write_paused(self) -> None:
        pass

    def write_finished(self, only_if_due: bool = False) -> None:
        pass

    def get_columns(self) -> Arrays:
        """Return the finished rows' results, sorted by `rows`, and any `history` entries."""
        parts = [*self._parts, *self._paused_parts.values()]
        columns = _concatenate_parts(parts or [{"rows": np.zeros(0, int)}])
        _, order = np.unique(columns["rows"], return_index=True)
        return {name: x if name == "history" else x[order] for name, x in columns.items()}

    def build_table(self, labels: list[dict[str, Any]], run_count: int, key: Any) -> Table:
        """Return the finished rows in order, given each cell's `labels` and the sweep's `key`."""
        results = self.get_columns()
        rows, history = results.pop("rows"), results.pop("history", None)
        cell, run = np.divmod(rows, run_count)
        table = Table({"cell": cell} | _build_label_columns(labels).take(cell) | {"run": run})
        names = [name for name in _COLUMN_ORDER if name in results]
        table |= {name: results[name] for name in [*names, *sorted(results.keys() - names)]}
        if "accepted" in table and not np.isnan(table["accepted"]).any():
            table["accepted"] = table["accepted"].astype(np.int64)
        table["seed"] = np.full(len(rows), key_to_integer(key))
        if history is not None:
            table["history"] = _split_history(history, rows)
        return table


class DirectoryStore(ResultStore):
    """Finished rows and paused batches, in memory and in the directory `path`."""

    def __init__(self, path: Path, row_count: int) -> None:
        super().__init__(row_count)
        self.path, self._part_index = path, 0
        for file in _list_numbered_files(path / "parts"):
            try:
                super().add_finished(read_arrays(file))
            except (ValueError, KeyError) as error:
                raise ValueError(f"{file} is damaged: delete it to redo its runs") from error
            self._part_index = max(self._part_index, int(file.stem) + 1)
        self._current_parts: list[Arrays] = []  # The contents of the file `_part_index`.
        self._outdated_files: list[Path] = []  # Paused states of the batches finished since.
        self._unwritten_paused: dict[Path, Arrays] = {}
        self._last_write_time = time.monotonic()

    def add_finished(self, part: Arrays) -> None:
        super().add_finished(part)
        self._current_parts.append(part)
        self._outdated_files.append(self._get_paused_file(part))
        self._unwritten_paused.pop(self._get_paused_file(part), None)

    def add_paused(self, group: Group, arrays: Arrays) -> None:
        super().add_paused(group, arrays)
        layout = {"layout": _get_layout(group)}
        self._unwritten_paused[self._get_paused_file(arrays)] = arrays | layout

    def read_paused(self, group: Group) -> Iterator[Arrays]:
        """Yield the stored batches that `group` can continue, and delete its others."""
        for file in self.list_paused_files(group):
            try:
                arrays = _pad_paused_batch(group, read_arrays(file))
                is_usable = np.array_equal(arrays.pop("layout"), _get_layout(group))
                with group.use_settings():
                    is_usable &= STATE_SERIALISER.matches_types(arrays, group.get_state_types())
            except (ValueError, KeyError):
                is_usable = False
            if is_usable and not self.is_finished[arrays["rows"]].any():
                yield arrays
            else:
                file.unlink()

    def write_paused(self) -> None:
        while self._unwritten_paused:
            _write_in_subdirectory(*self._unwritten_paused.popitem())

    def write_finished(self, only_if_due: bool = False) -> None:
        is_due = time.monotonic() > self._last_write_time + _WRITE_INTERVAL_SECONDS
        if not self._outdated_files or (only_if_due and not is_due):
            return
        part = _concatenate_parts(self._current_parts)
        _write_in_subdirectory(self.path / "parts" / f"{self._part_index:06}.npz", part)
        is_full = sum(column.nbytes for column in part.values()) >= _MIN_PART_BYTES
        self._part_index += is_full
        self._current_parts = [] if is_full else [part]
        for file in self._outdated_files:
            file.unlink(missing_ok=True)
        self._outdated_files, self._last_write_time = [], time.monotonic()

    def list_paused_files(self, group: Group) -> list[Path]:
        files = _list_numbered_files(self.path / "paused")
        return [file for file in files if int(file.stem) // group.run_count in group.cells]

    def _get_paused_file(self, arrays: Arrays) -> Path:
        return self.path / "paused" / f"{arrays['rows'][0]}.npz"


class DigestChanges(NamedTuple):
    """The digests of a stored sweep that differ from the current ones."""

    code: list[int]
    """Indices among the groups that have user-defined code."""
    cells: list[int]
    """The indices of the cells whose `data` digest differs."""
    is_same_version: bool
    """If so, a difference proves an edit."""


@contextmanager
def open_directory(
    path: Path,
    configuration: dict[str, Any],
    code_digests: list[str],
    verify: Callable[[DirectoryStore, DigestChanges], list[Group]],
) -> Iterator[DirectoryStore]:
    """Lock a new or empty directory, or one that holds this sweep. Leave any other unchanged.

    `verify` is `replay.verify_rows` for the current sweep.
    """
    versions = {"acojax": VERSION} | {name: version(name) for name in ("jax", "jaxlib", "numpy")}
    versions |= {"python": platform.python_version(), "backend": jax.default_backend()}
    header: dict[str, Any] = {"format": FORMAT_VERSION, "configuration": configuration}
    header = json.loads(json.dumps(header | {"code": code_digests, "versions": [versions]}))
    row_count = len(configuration["cells"]) * configuration["runs"]

    # Reject a mismatch that needs no rerun before creating the lock file.
    if stored := _read_matching_header(path, header):
        changes = _find_changes(header, stored)
        if changes.is_same_version and (changes.code or changes.cells):
            verify(DirectoryStore(path, row_count), changes)
    path.mkdir(parents=True, exist_ok=True)
    with acquire_lock(path, is_directory=True):
        stored = _read_matching_header(path, header)  # Another process may have written since.
        store = DirectoryStore(path, row_count)
        if stored:
            for group in verify(store, _find_changes(header, stored)):
                for paused_file in store.list_paused_files(group):
                    paused_file.unlink()
            is_new = stored["versions"][-1] != versions
            header["versions"] = stored["versions"] + [versions] * is_new
        if json.dumps(header) != json.dumps(stored):  # A label may be NaN.
            with write_atomically(path / _HEADER_NAME) as file:
                file.write(json.dumps(header, indent=1).encode())
        for temporary_file in path.glob(f"*/*{TEMPORARY_SUFFIX}"):
            temporary_file.unlink()
        try:
            yield store
        except (TypeError, ValueError):
            if not stored and _has_only(path, _HEADER_NAME):
                (path / _HEADER_NAME).unlink()  # The corrected sweep can then use the directory.
            raise


def read_stored_engines(path: Path) -> list[str]:
    """Return the engine of each cell of the sweep in `path`, or [] if there is no sweep."""
    return _list_engines(_read_header(path)) if (path / _HEADER_NAME).exists() else []


def has_unpadded_batches(path: Path) -> bool:
    """Return whether the sweep in `path` has paused batches that need unpadded programs."""
    for file in _list_numbered_files(path / "paused"):
        with suppress(OSError, ValueError, KeyError):
            return len(read_arrays(file)["layout"]) == _UNPADDED_LAYOUT_LENGTH
    return False


def build_mismatch_error(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} holds a different sweep (other {reason}): choose another directory")


def _read_header(path: Path) -> dict[str, Any]:
    try:
        header = json.loads((path / _HEADER_NAME).read_bytes())
        if (format_version := int(header["format"])) <= FORMAT_VERSION and not _is_complete(header):
            raise ValueError
    except (FileNotFoundError, TypeError, ValueError, KeyError) as error:
        reason = "is not empty, and holds no readable" if any(path.glob("*")) else "holds no"
        raise ValueError(f"{path} {reason} {_HEADER_NAME}") from error
    check_format_version(path, format_version)
    return header


def _is_complete(header: Any) -> bool:
    match header:
        case {
            "configuration": {"cells": [*cells], "runs": int(), "seed": [int(), int()]},
            "code": list(),
            "versions": [*_, {"acojax": str(), "jax": str()}],
        }:
            return all(isinstance(cell, dict) and "labels" in cell for cell in cells)
    return False


def _read_matching_header(path: Path, header: dict[str, Any]) -> dict[str, Any] | None:
    """Return the stored header, or None for an empty directory. Only its digests may differ."""
    if not path.exists() or _has_only(path, _HEADER_NAME + TEMPORARY_SUFFIX):
        return None
    stored = _read_header(path)
    new, old = (
        x | {"cells": [cell["labels"] for cell in x["cells"]]}
        for x in (header["configuration"], stored["configuration"])
    )
    if differences := [key for key in new if json.dumps(new[key]) != json.dumps(old.get(key))]:
        reason = ", ".join(differences).replace("cells", "algorithms, functions or parameters")
        if (engines := set(_list_engines(stored))) != set(_list_engines(header)):
            reason += f"; its engine is {' and '.join(sorted(engines))}"
        raise build_mismatch_error(path, reason)
    return stored


def _find_changes(header: dict[str, Any], stored: dict[str, Any]) -> DigestChanges:
    cells = zip(header["configuration"]["cells"], stored["configuration"]["cells"], strict=True)
    current, previous = header["versions"][-1], stored["versions"][-1]
    return DigestChanges(
        code=[i for i, x in enumerate(header["code"]) if stored["code"][i : i + 1] != [x]],
        cells=[i for i, (new, old) in enumerate(cells) if new["data"] != old.get("data")],
        is_same_version=all(current[name] == previous[name] for name in ("acojax", "jax")),
    )


def _list_engines(header: dict[str, Any]) -> list[str]:
    labels = [cell["labels"] for cell in header["configuration"]["cells"]]
    return [str(x.get("engine")) for x in labels if isinstance(x, dict)]


def _has_only(directory: Path, name: str) -> bool:
    return {file.name for file in directory.iterdir()} <= {DIRECTORY_LOCK_NAME, name}


def _list_numbered_files(directory: Path) -> list[Path]:
    """Omit the copies that file managers and synchronisation tools leave."""
    return sorted(file for file in directory.glob("*.npz") if file.stem.isdecimal())


def _get_layout(group: Group) -> np.ndarray:
    """Return the settings that a paused batch requires. A fourth entry marks padded states."""
    layout = [group.batch_size, group.options.is_sequential, group.is_x64]
    return np.array([*layout, 1] if group.is_padded else layout)


def _pad_paused_batch(group: Group, arrays: Arrays) -> Arrays:
    """Extend a sequential batch that is smaller than the group's with inactive elements."""
    size, *settings = arrays["layout"]
    if not group.options.is_sequential or size >= group.batch_size:
        return arrays
    keys = ["owners", *(key for key in arrays if key.startswith(STATE_SERIALISER.prefix))]
    padded = {key: group.pad_to_batch_size(arrays[key]) for key in keys}
    padded["live"] = np.pad(arrays["live"], (0, group.batch_size - size))
    return arrays | padded | {"layout": np.array([group.batch_size, *settings])}


def _write_in_subdirectory(path: Path, arrays: Arrays) -> None:
    path.parent.mkdir(exist_ok=True)
    write_arrays(path, arrays)


def _concatenate_parts(parts: list[Arrays]) -> Arrays:
    columns = Table.concatenate([{k: x for k, x in p.items() if k != "history"} for p in parts])
    if histories := [part["history"] for part in parts if "history" in part]:
        columns["history"] = np.concatenate(histories)
    return columns


def _build_label_columns(labels: list[dict[str, Any]]) -> Table:
    table = Table.concatenate([{name: np.array([x]) for name, x in c.items()} for c in labels])
    table["engine"] = table.pop("engine")  # It comes last.
    return table


def _split_history(entries: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return an array [improvement, 2] of t and fitness for each of `rows`."""
    order = np.argsort(entries[:, 0], kind="stable")
    histories = np.split(entries[order, 1:], np.searchsorted(entries[order, 0], rows[1:]))
    return np.fromiter(histories, object, len(rows))
