"""That the reference is a stand-in for `ops` and owes it nothing. tests/ops compares their numbers."""

import ast
import inspect
import pathlib

import jax
import numpy as np
import pytest

from jaxcnn import JaxcnnError, ops, reference


@pytest.mark.parametrize("name", sorted(set(ops.__all__) - {"filters"}))
def test_it_has_the_same_signature(name):
    def signature(library):
        parameters = inspect.signature(getattr(library, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    assert name in reference.__all__
    assert signature(reference) == signature(ops)


@pytest.mark.parametrize(
    "path", sorted(pathlib.Path(reference.__file__).parent.glob("*.py")), ids=lambda p: p.name
)
def test_it_borrows_only_errors_and_type_names(path):
    imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    names = {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
    own = ("jaxcnn.reference.", "jaxcnn.errors.")
    borrowed = {name for name in names if name.startswith(("jaxcnn", "jax.lax")) and not name.startswith(own)}
    assert borrowed <= {"jaxcnn.window.Padding", "jaxcnn.window.PerAxis", "jaxcnn.window.Shape"}


def test_it_calls_no_convolution_or_window_routine():
    def network(x, kernel):
        x = reference.conv_transpose(reference.conv(x, kernel), kernel)
        return reference.avg_pool(reference.max_pool(reference.blur_pool(x), 2), 2).sum()

    program = jax.jit(jax.grad(network, (0, 1))).lower(np.ones((1, 8, 8, 2)), np.ones((3, 3, 2, 2))).as_text()
    for call in "convolution", "reduce_window", "select_and_scatter", "custom_call":
        assert f"stablehlo.{call}" not in program


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": "valid"}, "does not fit"),
        ({"padding": "smae"}, "Did you mean 'same'"),
        ({"pad_mode": "mirror"}, "pad_mode"),
        ({"stride": (1, 1)}, "needs 1"),
        ({"stride": 0}, "1 or more"),
    ],
)
def test_the_mistake_is_named(options, message):
    with pytest.raises(JaxcnnError, match=message):
        reference.conv(np.ones((1, 2, 1)), np.ones((3, 1, 1)), **options)
