"""The calls that made unfinished-v1.tar.gz and unfinished-v2.tar.gz. Never make those files again."""

import numpy as np
import optax

import jaxcnn
from jaxcnn import nn

X = np.random.RandomState(0).normal(size=(16, 3)).astype("float32")
MODEL = nn.Sequential(head=nn.Dense(2, kernel_init="zeros"))
OPTIONS = {"batch_size": 8, "devices": 1, "verbose": False}
RUNS = {
    "values": (100 + 5 * X[:, :2], optax.sgd(0.1)),
    "tags": (np.float32(X[:, :2] > 0), optax.sgd(0.1)),
    "schedule-free": (np.int32(X[:, 0] > 0), optax.contrib.schedule_free_sgd(0.5)),
}


def fit(name, out, **changes):
    """Each was stopped after its first epoch."""
    y, optimizer = RUNS[name]
    return jaxcnn.fit(MODEL, (X, y), optimizer, epochs=2, validation=(X, y), out=out, **OPTIONS | changes)


def sweep(out, **changes):
    """It was killed in its second rung."""
    pair, grid = (X, np.int32(X[:, 0] > 0)), {"rate": [0.01, 1.0, 0.1, -0.1]}
    options = {"epochs": 3, "halving": 3, "validation": pair, "monitor": "val_loss", **OPTIONS, **changes}
    return jaxcnn.sweep(lambda hp: (MODEL, optax.sgd(hp["rate"], 0.9)), pair, grid=grid, out=out, **options)
