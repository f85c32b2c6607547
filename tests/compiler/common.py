"""Holding an accelerated function to the function itself, run in float64."""

import collections
import re

import jax
import numpy as np

import jaxcnn
from tests.ops.oracle import TOLERANCE, assert_close, in_float64, quick_jit, with_gradients


def check(function, *args, tolerance=TOLERANCE):
    """The value and each gradient on its own scale; with a gradient and without, which fuse differently."""
    expected = in_float64(quick_jit(with_gradients(function)), *args)
    fast = jaxcnn.accelerate(function)
    plain, got = quick_jit(lambda *args: (fast(*args), with_gradients(fast)(*args)))(*args)
    assert_close((plain, got[0]), (expected[0], expected[0]), tolerance)
    assert_gradients_close(got[1], expected[1], tolerance)


def assert_gradients_close(got, expected, tolerance=TOLERANCE):
    """A gradient that is zero but for rounding, as a bias's before a norm, has no scale but the others'."""
    largest = max(np.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(expected))

    def one(path, got, expected):
        if np.abs(expected).max(initial=0) < 1e-6 * largest:
            assert np.abs(got).max(initial=0) <= tolerance * largest, jax.tree_util.keystr(path)
        else:
            assert_close(got, expected, tolerance, jax.tree_util.keystr(path))

    jax.tree.map_with_path(one, got, expected)


def steps(function, *args):
    """What each pass does, and those that XLA runs."""
    rows = jaxcnn.explain(function, *args)
    on_xla = [row.does for row in rows if row.runs_on.startswith("XLA")]
    return [row.does for row in rows if not row.runs_on.startswith("XLA")], on_xla


def calls(function, *args):
    """How often the lowered program calls each kernel, and XLA's convolution and pools."""
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cpu",)).as_text("hlo")
    pattern = r'target="jaxcnn_(\w+?)_(?:avx|neon)| (convolution|reduce-window|select-and-scatter)\('
    return collections.Counter(ours or theirs for ours, theirs in re.findall(pattern, text))
