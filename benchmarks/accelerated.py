"""`jaxcnn.accelerate` on each library's networks."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp

import jaxcnn
from benchmarks import libraries
from benchmarks.steps import NETWORKS, batch_for, jaxcnn_step, own_loop
from benchmarks.timing import Table, interleave
from jaxcnn import models

DEFAULT = "resnet18", "mobilenet_v2", "unet"


def _step(library: str, name: str, x, y, around_apply=lambda f: f, **options):
    model = models.create(name, num_classes=NETWORKS[name][1])
    init, apply = libraries.translate(library, model, jnp.asarray(x))
    return own_loop(init, around_apply(functools.partial(apply, train=True)), x, y, **options)


def libraries_beside_nn(names: Sequence[str]) -> None:
    """A training step with `accelerate` around the model's apply. Above 1, `nn` is the faster."""
    table = Table("training step", ["nn"], list(libraries.LIBRARIES))
    for name in names or DEFAULT:
        x, y = batch_for(name)
        others = {library: _step(library, name, x, y, jaxcnn.accelerate) for library in libraries.LIBRARIES}
        table.add(name, interleave({"nn": jaxcnn_step(name, x, y), **others}, patience=2.5))
    table.close()


def whole_steps(names: Sequence[str]) -> None:
    """`accelerate` around a whole step, gradients included, beside the same step on stock JAX."""
    table = Table("training step", ["accelerated"], ["stock JAX"])
    for name in names or DEFAULT:
        for library in "Flax", "Equinox":
            step = functools.partial(_step, library, name, *batch_for(name))
            times = interleave({"accelerated": step(around_step=jaxcnn.accelerate), "stock JAX": step()})
            table.add(f"{name} in {library}", times)
    table.close()
