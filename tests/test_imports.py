"""Imports follow the layers of docs/architecture.md, and have no cycle."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import acojax

ROOT = Path(__file__).parents[1]

BASE = ["version", "validation", "limits", "pytrees", "storage", "table", "backend"]
BASE += ["padding", "sources"]
# What each package may import besides itself and `BASE`. An empty name stands for all of acojax.
ALLOWED_IMPORTS = {
    "backend": [],
    "kernels": ["engine.counter", "engine.random"],
    "engine": ["kernels"],
    "runtime": ["engine", "kernels"],
    "solver": ["runtime", "engine"],
    "bits": ["engine", "kernels"],
    "colony": ["engine", "kernels"],
    "hybrids": ["colony", "engine"],
    "continuous": ["runtime", "engine"],
    "formats": [],
    "problems": ["formats", "hybrids", "colony", "engine"],
    "analysis": [],
    "plotting": ["analysis", "bits.theory"],
    "sweeps": ["plotting", "analysis", "runtime", "engine", "kernels"],
    "cli": [""],
}
PROJECT_PACKAGES = ["acojax", "experiments", "benchmarks", "tests"]
JAX_INTERNALS = ["jaxlib", "jax._src", "jax.core", "jax.experimental", "jax.extend"]
JAX_INTERNALS += ["jax.interpreters"]
PUBLIC_NAMES = {"acojax"} | {
    f"{module.__name__}.{name}" for module in (acojax, acojax.colony) for name in module.__all__
}
ALLOWED_IN_EXPERIMENTS_COMMON = ["acojax.cli.program", "acojax.storage", "acojax.table"]


def list_sources(directory):
    return sorted((ROOT / directory).rglob("*.py"))


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def parse_source(path):
    return ast.parse(path.read_text("utf-8"))


def list_imports(nodes):
    """Yield the qualified name of everything that `nodes` import."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (x.name for x in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"relative import of {node.module}"
            yield from (f"{node.module}.{x.name}" for x in node.names)


def list_all_imports(path):
    """Include the imports inside functions and under `TYPE_CHECKING`."""
    return list(list_imports(ast.walk(parse_source(path))))


def list_attributes(path, modules):
    """Yield the qualified attributes that it reads from `modules`, a mapping of local names."""
    for node in ast.walk(parse_source(path)):
        if isinstance(node, ast.Attribute) and (module := modules.get(ast.unparse(node.value))):
            yield f"{module}.{node.attr}"


def is_within(name, modules):
    return any(f"{name}.".startswith(f"{module.rstrip('.')}.") for module in modules)


def test_the_architecture_page_lists_every_package():
    actual = {x.relative_to(ROOT / "acojax").parts[0] for x in list_sources("acojax")}
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    documented = re.findall(r"^\| `(\w+)/` \|", page, re.MULTILINE)
    assert documented == list(ALLOWED_IMPORTS)
    modules = {f"{name}.py" for name in [*BASE, "__init__", "__main__"] if name != "backend"}
    assert actual == {*ALLOWED_IMPORTS, *modules}


@pytest.mark.parametrize("package", [*ALLOWED_IMPORTS, *BASE[:-1]])
def test_a_package_imports_only_lower_layers(package):
    allowed = [f"acojax.{x}" for x in [package, *BASE, *ALLOWED_IMPORTS.get(package, [])]]
    assert not [
        (path.name, name)
        for path in list_sources("acojax")
        if is_within(get_module_name(path), [f"acojax.{package}"])
        for name in list_all_imports(path)
        if is_within(name, PROJECT_PACKAGES) and not is_within(name, allowed)
    ]


def test_no_module_is_in_an_import_cycle():
    paths = {get_module_name(path): path for path in list_sources("acojax")}
    graph = {
        module: {x if x in paths else x.rpartition(".")[0] for x in list_all_imports(path)}
        for module, path in paths.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())  # Raises `CycleError`.
    assert order.index("acojax.engine.loops") < order.index("acojax.sweeps.sweep")


def test_only_the_backend_and_the_kernels_use_jax_internals():
    assert not [
        (path.name, name)
        for path in list_sources("acojax")
        if not is_within(get_module_name(path), ["acojax.backend", "acojax.kernels"])
        for name in [*list_all_imports(path), *list_attributes(path, {"jax": "jax"})]
        if is_within(name, JAX_INTERNALS)
    ]


def test_private_and_experimental_jax_is_imported_lazily():
    """`kernels.mosaic` is itself imported inside a function, when a kernel is lowered."""
    assert [
        get_module_name(path)
        for path in list_sources("acojax")
        if any(
            is_within(name, ["jaxlib", "jax._src", "jax.experimental", "acojax.kernels.mosaic"])
            for name in list_imports(parse_source(path).body)
        )
    ] == ["acojax.kernels.mosaic"]


def test_only_the_runtime_starts_threads():
    constructors = ["threading.Thread", "concurrent.futures.ThreadPoolExecutor"]
    assert {
        get_module_name(path)
        for path in list_sources("acojax")
        for name in [*list_all_imports(path), *list_attributes(path, {"threading": "threading"})]
        if name in constructors
    } == {"acojax.runtime.workers", "acojax.kernels.self_test"}


def test_no_test_imports_another_test():
    assert not [
        (path.name, name)
        for path in list_sources("tests")
        for name in list_all_imports(path)
        if is_within(name, ["tests"]) and not is_within(name, ["tests.support"])
    ]


def test_experiments_use_only_public_names():
    def list_used_names(path):
        imports = list_all_imports(path)
        modules = {"acojax": "acojax", "acojax.colony": "acojax.colony"}
        modules |= {"colony": "acojax.colony"} if "acojax.colony" in imports else {}
        return [*imports, *list_attributes(path, modules)]

    assert not [
        (path.name, name)
        for path in list_sources("experiments")
        for name in list_used_names(path)
        if is_within(name, ["acojax", "benchmarks", "tests"])
        and name not in PUBLIC_NAMES
        and not (path.parent.name == "common" and is_within(name, ALLOWED_IN_EXPERIMENTS_COMMON))
    ]
