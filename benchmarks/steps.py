"""The networks, and their training steps in jaxcnn. No peer is imported here."""

import functools
import queue
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcnn
from benchmarks import random_nets
from jaxcnn import models, nn

# The batch's shape, and the number of classes.
SMALL = {
    "lenet5": ((128, 28, 28, 1), 10),
    "convnet": ((128, 28, 28, 1), 10),
    "resnet20": ((128, 32, 32, 3), 10),
}
IMAGENET = (16, 224, 224, 3), 1000
LARGE = dict.fromkeys(["resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0", "convnext_tiny"], IMAGENET)
NETWORKS = SMALL | LARGE | {"unet": ((8, 128, 128, 3), 2)}
DTYPES = "float32", "bfloat16"
OPTIMIZER = optax.sgd(0.001, momentum=0.9)
KEY = jax.random.key(0)


class Network(NamedTuple):
    model: nn.Sequential
    shape: tuple[int, ...]
    classes: int
    is_per_pixel: bool


def network(name: str) -> Network:
    """Any model that `models.create` makes, or a random one."""
    kind = name.partition("-")[0]
    if kind in random_nets.KINDS:
        return Network(*random_nets.draw(name), kind == "decoder")
    shape, classes = NETWORKS.get(name, IMAGENET)
    return Network(models.create(name, num_classes=classes), shape, classes, name == "unet")


def batch_for(name: str, size: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    _, shape, classes, is_per_pixel = network(name)
    shape = (size or shape[0], *shape[1:])
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=shape[:-1] if is_per_pixel else shape[0], dtype=np.int32)
    return random.standard_normal(shape, np.float32), labels


def step_of(apply: Callable, dtype: str | None = None) -> Callable:
    """A step as a user writes it, over `apply(params, state, x, key) -> (logits, state)`."""

    def loss(params, state, x, y, key):
        logits, state = apply(params, state, x.astype(dtype or x.dtype), key)
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), y).mean(), state

    def step(carry, x, y):
        params, state, optimizer, key = carry
        key, step_key = jax.random.split(key)
        gradients, state = jax.grad(loss, has_aux=True)(params, state, x, y, step_key)
        updates, optimizer = OPTIMIZER.update(gradients, optimizer)
        return optax.apply_updates(params, updates), state, optimizer, key

    return step


def start_of(init: Callable, key):
    """What a step carries."""
    params, state = init(key)
    return params, state, OPTIMIZER.init(params), key


def own_loop(
    init: Callable,
    apply: Callable,
    x,
    y,
    dtype: str = "float32",
    members: int = 0,
    shared: bool = True,
    around_step: Callable = lambda f: f,
) -> Callable[[], object]:
    """The jitted step, or that of `members` models under vmap, on a shared batch or a batch each."""
    start, step = functools.partial(start_of, init), around_step(step_of(apply, dtype))
    key, x, y = jax.random.key(0), jnp.asarray(x), jnp.asarray(y)
    if members:
        axis = None if shared else 0
        start, step, key = jax.vmap(start), jax.vmap(step, (0, axis, axis)), jax.random.split(key, members)
        x, y = (x, y) if shared else (jnp.stack([x] * members), jnp.stack([y] * members))
    step, carry = jax.jit(step, donate_argnums=0), jax.jit(start)(key)

    def run():
        nonlocal carry
        carry = step(carry, x, y)
        carry[-1].block_until_ready()

    return run


def _functions(name: str) -> tuple[Callable, Callable]:
    model, shape, *_ = network(name)

    def apply(params, state, x, key):
        return model.apply(params, state, x, train=True, key=key)

    return functools.partial(model.init, x=shape), apply


def jaxcnn_step(name: str, x, y, **options) -> Callable[[], object]:
    return own_loop(*_functions(name), x, y, **options)


def temporaries(name: str, size: int, dtype: str) -> int:
    """The bytes that XLA sets aside for a step at this batch size, besides its arguments and results."""
    init, apply = _functions(name)
    carry = jax.eval_shape(functools.partial(start_of, init), KEY)
    step = jax.jit(step_of(apply, dtype), donate_argnums=0).lower(carry, *batch_for(name, size))
    return step.compile().memory_analysis().temp_size_in_bytes


def fit_epoch(name: str, steps: int, dtype: str) -> Callable[[], object]:
    model, (size, *_), classes, _ = network(name)
    labels = [str(label) for label in range(classes)]
    data = jaxcnn.data.from_arrays(*batch_for(name, size * steps), classes=labels, validation=0)
    return epochs_of(model, data, size, dtype)


def epochs_of(model, data, batch_size: int, dtype: str = "float32") -> Callable[[], object]:
    """Each call lets one `fit`, which waits in its callback meanwhile, run an epoch."""
    go, done = queue.SimpleQueue(), queue.SimpleQueue()

    def fit():
        try:
            go.get()
            options = {"epochs": 10**4, "callback": lambda run: done.put(None) or go.get(), "verbose": False}
            jaxcnn.fit(model, data, OPTIMIZER, batch_size=batch_size, dtype=dtype, **options)
        except Exception as error:
            done.put(error)

    def run():
        go.put(False)
        if error := done.get():
            raise error

    (thread := threading.Thread(target=fit, daemon=True)).start()
    weakref.finalize(run, lambda: go.put(True) or thread.join())
    return run
