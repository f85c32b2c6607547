"""Imports point down, and importing the package is light and changes nothing."""

import ast
import subprocess
import sys
from pathlib import Path

import jaxcnn

PACKAGE = Path(jaxcnn.__file__).parent
TOP_DOWN = ["__main__", "cli", "config", "analysis", "sweeps", "training", "models", "data", "nn"]
TOP_DOWN += ["compiler", "ops", "reference", "kernels", "window", "text", "checks", "cores", "errors"]


def imports():
    """Each (part, part that it imports)."""
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom) and part != "__init__":
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = ((prefix + alias.name).split(".") for alias in node.names)
                yield from ((part, name[1]) for name in names if name[0] == "jaxcnn" and len(name) > 1)


def test_imports_point_down():
    found = set(imports())
    assert {(a, b) for a, b in found if TOP_DOWN.index(a) > TOP_DOWN.index(b)} == set()
    assert {a for a, b in found if b == "kernels"} == {"ops", "kernels"}
    assert {b for a, b in found if a == "reference"} <= {"reference", "errors", "window"}


def test_importing_is_light_and_changes_no_setting():
    program = """
import os, sys, jax, optax
before = dict(os.environ), dict(jax.config.values)
import jaxcnn
jaxcnn.fit, jaxcnn.load, jaxcnn.data
assert before == (dict(os.environ), dict(jax.config.values))
heavy = {"numba", "orbax", "grain", "matplotlib", "pydantic", "PIL", "huggingface_hub", "pooch", "typer"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
