"""Imports point one way: a module imports only from its own package or an earlier layer."""

import ast
import graphlib
from pathlib import Path

import mosopi_jax

PACKAGE_DIRECTORY = Path(mosopi_jax.__file__).parent
# Packages within one layer do not import each other.
LAYERS = [
    "errors",
    "validation",
    "part spaces",
    "config",
    "numerics",
    "exact",
    "envs",
    "models",
    "data",
    "optimisation",
    "greedy evaluation",
    "algorithm",
    "presets",
    "training",
    "runs",
    "outputs",
    "__init__",
    "cli",
    "__main__",
]
LAYER_INDICES = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}
MODULE_PATHS = {
    ".".join(path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts): path
    for path in PACKAGE_DIRECTORY.rglob("*.py")
}


def list_imported_modules(nodes):
    """Return the package's modules that the `from ... import` statements in `nodes` load."""
    modules = set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mosopi_jax"):
            for alias in node.names:
                parts = [*node.module.split(".")[1:], alias.name]
                candidates = parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"]
                modules.add(next(filter(MODULE_PATHS.__contains__, map(".".join, candidates))))
    return modules


def test_modules_import_only_from_earlier_layers():
    violations = []
    for module, path in MODULE_PATHS.items():
        package = module.partition(".")[0]
        for imported in list_imported_modules(ast.walk(ast.parse(path.read_bytes()))):
            target = imported.partition(".")[0]
            if target != package and LAYER_INDICES[target] >= LAYER_INDICES[package]:
                violations.append((module, imported))
    assert not violations


def test_module_level_imports_have_no_cycle():
    graph = {
        module: list_imported_modules(ast.parse(path.read_bytes()).body)
        for module, path in MODULE_PATHS.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULE_PATHS)
