"""An Equinox model through `fit`. Its params are the model's own pytree, and it is channels-first."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import jaxcnn


def network(key):
    first, second = jax.random.split(key)
    layers = [
        eqx.nn.Conv2d(1, 8, 3, padding=1, key=first),
        eqx.nn.Lambda(jax.nn.relu),
        eqx.nn.MaxPool2d(4, 4),
    ]
    return eqx.nn.Sequential([*layers, eqx.nn.Lambda(jnp.ravel), eqx.nn.Linear(8 * 7 * 7, 10, key=second)])


class FromEquinox(jaxcnn.nn.Layer):
    def __init__(self, make):
        self.make = make
        _, self.rest = eqx.partition(make(jax.random.key(0)), eqx.is_array)

    def init(self, key, x):
        return eqx.filter(self.make(key), eqx.is_array), {}

    def apply(self, params, state, x, *, train=False, key=None):
        return jax.vmap(eqx.combine(params, self.rest))(jnp.moveaxis(x, -1, 1)), state


def main(epochs=3):
    data = jaxcnn.data.load("fashion_mnist_sample")
    return jaxcnn.fit(FromEquinox(network), data, optax.adam(1e-2), epochs=epochs).test.accuracy


if __name__ == "__main__":
    main()
