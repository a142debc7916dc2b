"""What an install brings, and which way imports go."""

import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]


def imported(nodes):
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return names | {node.module for node in nodes if isinstance(node, ast.ImportFrom)}


def trees(folder):
    return [ast.parse(path.read_text("utf-8")) for path in (ROOT / folder).rglob("*.py")]


def packages(modules):
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"jaxmap"}


def declared(requirements):
    return {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}


def test_every_imported_package_is_declared():
    """An extra is imported only inside a function."""
    core = declared(PROJECT["dependencies"])
    extras = declared(name for extra in PROJECT["optional-dependencies"].values() for name in extra)
    assert packages(imported([node for tree in trees("jaxmap") for node in tree.body])) <= core
    assert packages(imported([node for tree in trees("jaxmap") for node in ast.walk(tree)])) <= core | extras


def test_the_compiler_imports_nothing_else_of_jaxmap():
    modules = imported([node for tree in trees("jaxmap/compiler") for node in ast.walk(tree)])
    assert {tuple(name.split(".")[:2]) for name in modules if name.startswith("jaxmap")} == {("jaxmap", "compiler")}
