"""Holding the default backend, XLA and the float64 reference to each other."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxcnn
from jaxcnn import ops, reference

TOLERANCE = 2e-5
BACKENDS = ("kernels", "xla")


def normal(*shapes, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def assert_close(got, expected, tolerance=TOLERANCE, label=""):
    """For each array, the largest error is small beside the largest magnitude."""

    def check(path, got, expected):
        got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
        assert got.shape == expected.shape, f"{label} {jax.tree_util.keystr(path)}"
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        message = f"{label} {jax.tree_util.keystr(path)}"
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * largest, err_msg=message)

    jax.tree.map_with_path(check, got, expected)


def quick_jit(function):
    """jit for a function that runs once on tiny arrays, where optimising would take the most time."""
    options = {"xla_backend_optimization_level": 0}
    if jax.__version__.startswith("0.10."):  # compiles in a quarter of the time; jax 0.12 lacks the option
        options["xla_cpu_use_fusion_emitters"] = False
    return jax.jit(function, compiler_options=options)


def in_float64(function, *args):
    with jax.enable_x64():
        args = jax.tree.map(lambda a: np.asarray(a, np.float64), args)
        return jax.device_get(function(*args))


def with_gradients(function):
    """The function's value, and the gradient of a fixed random projection of it by each argument."""

    def both(*args):
        value, pull_back = jax.vjp(function, *args)
        return value, pull_back(jax.tree.map(lambda y: jnp.asarray(*normal(y.shape, seed=1), y.dtype), value))

    return both


def on_each_backend(function):
    """One function for both, so that what they share compiles once."""

    def run(*args):
        results = {}
        for name in BACKENDS:
            with jaxcnn.backend(name):
                results[name] = function(*args)
        return results

    return run


def assert_agree(call, *args):
    """`call(library, *args)` has the reference's value and gradients on each backend."""
    expected = in_float64(quick_jit(with_gradients(lambda *args: call(reference, *args))), *args)
    got = quick_jit(on_each_backend(with_gradients(lambda *args: call(ops, *args))))(*args)
    assert_close(got, dict.fromkeys(BACKENDS, expected))
