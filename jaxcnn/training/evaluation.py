"""`evaluate`: from a trained model and data to its scores."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxcnn.checks import check_count
from jaxcnn.data import Dataset, Heads, Split, Task, held_out, load_held_out, trees
from jaxcnn.data.losses import Loss
from jaxcnn.errors import JaxcnnError
from jaxcnn.models import Trained, precision
from jaxcnn.training.batches import Batches, first_batch, for_floats, is_arrays
from jaxcnn.training.devices import Devices, Layout, make_mesh
from jaxcnn.training.metrics import Metrics
from jaxcnn.training.scoring import Evaluation, Scorer, outputs_of


def evaluate(
    trained: Any,
    data: Any,
    *,
    batch_size: int = 128,
    loss: Loss | None = None,
    metrics: Any = (),
    devices: Devices = None,
    dtype: DTypeLike = "float32",
) -> Evaluation:
    """Score a trained model, or a sweep's ensemble. With several hosts, all must call this.

    Args:
        data: a `Split`, arrays `(x, y)`, or batches; or a `Dataset`, name or path, of which the test split
            is scored, or else the validation split.
        loss: by default that of the model's task.
        metrics: names and functions to score by, beside the task's own. See `Options`.
        dtype: what the model computes in, float32 or bfloat16. The scores are taken in float32.
    """
    check_count("batch_size", batch_size)
    models: Sequence[Trained] = getattr(trained, "models", [trained])
    if not models or not all(isinstance(model, Trained) for model in models) or hasattr(trained, "best"):
        raise JaxcnnError(
            f"a {type(trained).__name__} cannot be scored. Pass run.trained, sweep.best, sweep.ensemble(), "
            "or what jaxcnn.load returns."
        )
    layers = [precision.computing_in(dtype, model.model) for model in models]
    task, steps = models[0].task, [model.preprocessing for model in models]
    if isinstance(data, str | os.PathLike):
        data = load_held_out(data, steps[0], task)
    elif isinstance(data, Dataset) or is_arrays(data):
        data = held_out(data, steps[0], task)
    elif not isinstance(data, Split):
        data = list(data) if isinstance(data, Iterator) else data
        x, _ = first_batch(data)
        steps = [for_floats(each, x) for each in steps]
        data = Batches(data, steps[0], task)

    def forward(weights: Any, x: Any) -> Any:
        found = [outputs_of(m, s, task, w, x) for m, s, w in zip(layers, steps, weights, strict=True)]
        return found[0] if len(models) == 1 else _together(task, *zip(*found, strict=True))

    layout = Layout(make_mesh(devices))
    scorer = Scorer(forward, loss, Metrics.chosen(task, metrics, final=True), layout)
    return scorer(layout.share([(model.params, model.state) for model in models]), [data], batch_size)[0]


def _together(task: Task, outputs: Sequence[Any], logits: Sequence[Any]) -> tuple[Any, Any]:
    """The outputs and the logits that decode to the mean of several models' predictions."""

    def mean(head: Task, *parts: jax.Array) -> jax.Array:
        stacked, log_mean = jnp.stack(parts), lambda logs: jax.nn.logsumexp(logs, 0) - jnp.log(len(parts))
        if head.classes is None:
            return stacked.mean(0)
        if head.kind == "multilabel":
            return log_mean(jax.nn.log_sigmoid(stacked)) - log_mean(jax.nn.log_sigmoid(-stacked))
        return log_mean(jax.nn.log_softmax(stacked))

    if isinstance(task, Heads):
        joint = trees.rebuilt(task.heads, (mean(*part) for _, *part in task.parts(*logits)))
    else:
        joint = jax.tree.map(lambda *parts: mean(task, *parts), *logits)
    # Where the models give probabilities, so does the ensemble.
    return jax.tree.map(
        lambda a, b, own, decoded: own if a is b else decoded,
        outputs[0],
        logits[0],
        joint,
        task.decode(joint),
    ), joint
