"""A gradient for each example with `vmap`, then their clipped mean, as differentially private SGD needs."""

import jax
import jax.numpy as jnp
import optax

import jaxcnn
from jaxcnn import nn

# No BatchNorm: in training it would make each example's output depend on the others.
MODEL = nn.Sequential(nn.Conv(8, 3), nn.ReLU(), nn.MaxPool(2), nn.Flatten(), nn.Dense(10))


def loss_of(params, images, labels):
    logits, _ = MODEL.apply(params, {}, images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.jit
def clipped_gradient(params, images, labels, limit):
    """The mean of the examples' gradients, each cut to a norm of `limit`, and their norms before that."""
    grads = jax.vmap(jax.grad(loss_of), (None, 0, 0))(params, images[:, None], labels[:, None])
    norms = jax.vmap(optax.tree.norm)(grads)
    weights = jnp.minimum(1, limit / norms) / len(norms)
    return jax.tree.map(lambda grad: jnp.tensordot(weights, grad, 1), grads), norms


def main():
    data = jaxcnn.data.load("fashion_mnist_sample")
    images, labels = data.preprocessing.normalise(data.train.inputs[:8]), data.train.targets[:8]
    params, _ = jax.jit(MODEL.init)(jax.random.key(0), images)
    gradient, norms = clipped_gradient(params, images, labels, 1.0)
    for label, norm in zip(labels, norms.tolist(), strict=True):
        print(f"{data.classes[label]:12} {norm:6.1f}")
    print(f"{'clipped mean':12} {optax.tree.norm(gradient):6.1f}")
    return params, images, labels


if __name__ == "__main__":
    main()
