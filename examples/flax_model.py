"""A Flax model through `fit`. Wrapped as a layer, it runs on the kernels with no further step."""

import dataclasses

import flax.linen as linen
import jax.numpy as jnp
import optax

import jaxcnn


class Network(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.9)(linen.Conv(8, (3, 3))(x))
        x = linen.max_pool(linen.relu(x), (4, 4), (4, 4))
        return linen.Dense(10)(x.reshape(len(x), -1))


@dataclasses.dataclass(frozen=True)
class FromFlax(jaxcnn.nn.Layer):
    module: linen.Module

    def init(self, key, x):
        variables = self.module.init(key, jnp.zeros(x.shape, x.dtype), train=False)
        return variables.pop("params"), variables

    def apply(self, params, state, x, *, train=False, key=None):
        return self.module.apply({"params": params, **state}, x, train, rngs=key, mutable=list(state))


def main(epochs=3):
    data = jaxcnn.data.load("fashion_mnist_sample")
    return jaxcnn.fit(FromFlax(Network()), data, optax.adam(1e-2), epochs=epochs).test.accuracy


if __name__ == "__main__":
    main()
