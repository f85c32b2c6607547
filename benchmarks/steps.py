"""The networks, and their training steps in jaxcnn. No peer is imported here."""

import functools
import queue
import threading
import weakref
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcnn
from jaxcnn import models

# The batch's shape, and the number of classes.
SMALL = {
    "lenet5": ((128, 28, 28, 1), 10),
    "convnet": ((128, 28, 28, 1), 10),
    "resnet20": ((128, 32, 32, 3), 10),
}
LARGE = dict.fromkeys(
    ["resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0", "convnext_tiny"], ((16, 224, 224, 3), 1000)
)
NETWORKS = SMALL | LARGE | {"unet": ((8, 128, 128, 3), 2)}
OPTIMIZER = optax.sgd(0.001, momentum=0.9)
KEY = jax.random.key(0)


def batch_for(name: str, size: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    shape, classes = NETWORKS[name]
    shape = (size or shape[0], *shape[1:])
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=shape[:-1] if name == "unet" else shape[0], dtype=np.int32)
    return random.standard_normal(shape, np.float32), labels


def step_of(apply: Callable) -> Callable:
    """A step as a user writes it, over `apply(params, state, x, key) -> (logits, state)`."""

    def loss(params, state, x, y, key):
        logits, state = apply(params, state, x, key)
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), y).mean(), state

    def step(carry, x, y):
        params, state, optimizer, key = carry
        key, step_key = jax.random.split(key)
        gradients, state = jax.grad(loss, has_aux=True)(params, state, x, y, step_key)
        updates, optimizer = OPTIMIZER.update(gradients, optimizer)
        return optax.apply_updates(params, updates), state, optimizer, key

    return step


def own_loop(
    init: Callable,
    apply: Callable,
    x,
    y,
    members: int = 0,
    shared: bool = True,
    around_step: Callable = lambda f: f,
) -> Callable[[], object]:
    """The jitted step, or that of `members` models under vmap, on a shared batch or a batch each."""

    def start(key):
        params, state = init(key)
        return params, state, OPTIMIZER.init(params), key

    step, key, x, y = around_step(step_of(apply)), jax.random.key(0), jnp.asarray(x), jnp.asarray(y)
    if members:
        axis = None if shared else 0
        start, step, key = jax.vmap(start), jax.vmap(step, (0, axis, axis)), jax.random.split(key, members)
        x, y = (x, y) if shared else (jnp.stack([x] * members), jnp.stack([y] * members))
    step, carry = jax.jit(step, donate_argnums=0), start(key)

    def run():
        nonlocal carry
        carry = step(carry, x, y)
        carry[-1].block_until_ready()

    return run


def jaxcnn_step(name: str, x, y, **mapping) -> Callable[[], object]:
    model = models.create(name, num_classes=NETWORKS[name][1])

    def apply(params, state, x, key):
        return model.apply(params, state, x, train=True, key=key)

    return own_loop(functools.partial(model.init, x=x.shape), apply, x, y, **mapping)


def fit_epoch(name: str, steps: int) -> Callable[[], object]:
    (size, *_), classes = NETWORKS[name]
    data = jaxcnn.data.from_arrays(*batch_for(name, size * steps), validation=0)
    return epochs_of(models.create(name, num_classes=classes), data, size)


def epochs_of(model, data, batch_size: int) -> Callable[[], object]:
    """Each call lets one `fit`, which waits in its callback meanwhile, run an epoch."""
    go, done = queue.SimpleQueue(), queue.SimpleQueue()

    def fit():
        try:
            go.get()
            options = {"epochs": 10**4, "callback": lambda run: done.put(None) or go.get(), "verbose": False}
            jaxcnn.fit(model, data, OPTIMIZER, batch_size=batch_size, **options)
        except Exception as error:
            done.put(error)

    def run():
        go.put(False)
        if error := done.get():
            raise error

    (thread := threading.Thread(target=fit, daemon=True)).start()
    weakref.finalize(run, lambda: go.put(True) or thread.join())
    return run
