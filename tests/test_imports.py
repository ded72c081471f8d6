"""Imports run one way: a package may import only from the layers above its own."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

LAYERS = [
    "errors",
    "support _native",
    "solver sharding",
    "initializers ir",
    "dialects",
    "analysis",
    "pipeline",
    "cost api.checks api.module_names",
    "api.recipe",
    "api.options",
    "search",
    "api.plan_format",
    "api.plan_file engines.interpreter",
    "passes",
    "api.opaque_rows api.plan_words api.timing api.tool_settings",
    "engines api.plan_rows",
    "importers api.plan",
    "api report",
    "passes.manager",
    "checkpoint",
    "nn jax torch",
    "cli",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.glob("parcomp/**/*.py"))
}


def layer_of(module):
    """A module that is listed by itself stands apart from its package."""
    parts = module.split(".")[1:3]
    return ".".join(parts) if ".".join(parts) in DEPTH else parts[0]


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


@pytest.fixture(scope="module")
def trees():
    return {name: ast.parse(path.read_text()) for name, path in MODULES.items() if "." in name}


def test_no_package_imports_from_its_own_layer_or_a_later_one(trees):
    backwards = []
    for name, tree in trees.items():
        for target in imported(ast.walk(tree)):
            if target.startswith("parcomp."):
                ours, theirs = layer_of(name), layer_of(target)
                if ours != theirs and DEPTH[theirs] >= DEPTH[ours]:
                    backwards.append(f"{name} imports {target}")
    assert not backwards


def test_modules_form_no_cycle(trees):
    TopologicalSorter({name: set(imported(tree.body)) for name, tree in trees.items()}).prepare()


def test_the_package_imports_nothing_from_the_rest_of_the_checkout(trees):
    roots = {name.split(".")[0] for tree in trees.values() for name in imported(ast.walk(tree))}
    assert not roots & {"tests", "benchmarks", "examples", "fuzz"}
