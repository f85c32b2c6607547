"""Train LeNet-5 with a loop of your own: a model is two pure functions, so this is ordinary JAX."""

import jax
import optax

import jaxcnn


def main(epochs=3):
    data = jaxcnn.data.load("fashion_mnist_sample")
    model, optimizer = jaxcnn.models.create("lenet5", num_classes=10), optax.adamw(3e-3)
    normalise = data.preprocessing.normalise

    @jax.jit
    def step(params, state, optimizer_state, key, images, labels):
        def loss_of(params):
            logits, new_state = model.apply(params, state, normalise(images), train=True, key=key)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), new_state

        (loss, state), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return optax.apply_updates(params, updates), state, optimizer_state, loss

    key = jax.random.key(0)
    params, state = jax.jit(model.init)(key, normalise(data.train.inputs[:1]))
    optimizer_state = optimizer.init(params)
    for epoch in range(epochs):
        for batch in data.train.batches(128, seed=0, epoch=epoch):
            key, step_key = jax.random.split(key)
            params, state, optimizer_state, loss = step(params, state, optimizer_state, step_key, *batch)
        print(f"epoch {epoch + 1}: last loss {loss:.3f}")

    trained = jaxcnn.models.Trained(model, params, state, data.task, data.preprocessing)
    accuracy = jaxcnn.evaluate(trained, data).accuracy
    print(f"test accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
