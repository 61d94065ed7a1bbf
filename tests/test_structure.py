"""What the layers in pyproject.toml cannot say."""

import ast
from graphlib import TopologicalSorter

from tests.support import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): tree
    for path in (ROOT / "stratckpt").rglob("*.py")
    if (tree := ast.parse(path.read_text()))
}


def imports_of(node):
    """At any depth, but not those that only a type checker sees."""
    if isinstance(node, ast.ImportFrom):
        for alias in node.names:
            inner = f"{node.module}.{alias.name}"
            yield inner if inner in MODULES else node.module
    elif not (isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_of(child)


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: set(imports_of(tree)) & MODULES.keys() for name, tree in MODULES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_the_forms_ask_for_a_forms_name():
    names = {"checkpoint2", "unified", "huggingface", "peft", "Checkpoint 2.0"}
    askers = {
        module
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare) and not module.startswith("stratckpt.forms")
        for part in ast.walk(node)
        if isinstance(part, ast.Constant) and part.value in names
    }
    assert not askers
