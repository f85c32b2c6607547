"""A layer of your own. It trains, is summarised and is saved like any other."""

import dataclasses
import tempfile

import jax
import jax.numpy as jnp
import optax

import jaxcnn
from jaxcnn import analysis, nn


@dataclasses.dataclass(frozen=True)
class MixedPool(nn.Layer):
    """A learned blend of max and average pooling. Lee et al., "Generalizing Pooling Functions", 2016."""

    window: int = 2

    def init(self, key, x):
        return {"mix": jnp.zeros(())}, {}  # the params, and no state

    def apply(self, params, state, x, *, train=False, key=None):
        share = jax.nn.sigmoid(params["mix"])
        largest, mean = jaxcnn.ops.max_pool(x, self.window), jaxcnn.ops.avg_pool(x, self.window)
        return share * largest + (1 - share) * mean, state


def main(epochs=3):
    model = nn.Sequential(nn.Conv(8, 3), nn.ReLU(), MixedPool(4), nn.Flatten(), nn.Dense(10))
    print(analysis.summary(model, (1, 28, 28, 1)))
    run = jaxcnn.fit(model, jaxcnn.data.load("fashion_mnist_sample"), optax.adam(1e-2), epochs=epochs)

    with tempfile.TemporaryDirectory() as folder:
        run.trained.save(folder)
        loaded = jaxcnn.load(folder, layers=[MixedPool])  # loading imports nothing, so name the class
    share = float(jax.nn.sigmoid(loaded.params["mixed_pool0"]["mix"]))
    print(f"the pool takes {share:.0%} from the maximum")
    return run.test.accuracy, share


if __name__ == "__main__":
    main()
