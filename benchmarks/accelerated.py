"""`jaxcnn.accelerate` on each library's networks."""

import functools
from collections.abc import Iterable, Sequence

import jax.numpy as jnp

import jaxcnn
from benchmarks import libraries
from benchmarks.steps import batch_for, jaxcnn_step, network, own_loop
from benchmarks.timing import Table, interleave

DEFAULT = "resnet18", "mobilenet_v2", "unet"


def _able(names: Iterable[str], dtype: str) -> list[str]:
    """Of the translations, only Flax's computes in its input's dtype."""
    return [library for library in names if dtype == "float32" or library == "Flax"]


def _step(library: str, name: str, x, y, around_apply=lambda f: f, **options):
    init, apply = libraries.translate(library, network(name).model, jnp.asarray(x))
    return own_loop(init, around_apply(functools.partial(apply, train=True)), x, y, **options)


def libraries_beside_nn(names: Sequence[str], dtype: str) -> None:
    """A training step with `accelerate` around the model's apply. Above 1, `nn` is the faster."""
    table = Table(f"training step, {dtype}", ["nn"], able := _able(libraries.LIBRARIES, dtype))
    for name in names or DEFAULT:
        x, y = batch_for(name)
        others = {library: _step(library, name, x, y, jaxcnn.accelerate, dtype=dtype) for library in able}
        table.add(name, interleave({"nn": jaxcnn_step(name, x, y, dtype=dtype), **others}, patience=2.5))
    table.close()


def whole_steps(names: Sequence[str], dtype: str) -> None:
    """`accelerate` around a whole step, gradients included, beside the same step on stock JAX."""
    table = Table(f"training step, {dtype}", ["accelerated"], ["stock JAX"])
    for name in names or DEFAULT:
        for library in _able(["Flax", "Equinox"], dtype):
            step = functools.partial(_step, library, name, *batch_for(name), dtype=dtype)
            times = interleave({"accelerated": step(around_step=jaxcnn.accelerate), "stock JAX": step()})
            table.add(f"{name} in {library}", times)
    table.close()
