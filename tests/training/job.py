"""A tiny run that uses everything a checkpoint must hold. Tests import it, or start it as a process."""

import argparse
import os
import resource
import signal
import sys

import jax
import numpy as np
import optax

import jaxcnn
from benchmarks import loopback
from jaxcnn import data, nn
from jaxcnn.training import feeds

MODEL = nn.Sequential(
    *(nn.Conv(4, 3, use_bias=False), nn.BatchNorm(), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2)),
    head=nn.Dense(3),
)


def dataset(seed=0):
    images = np.random.RandomState(seed).randint(256, size=(71, 6, 6, 1)).astype("uint8")
    labels = images[:, :3, 0, 0].argmax(1)
    return data.from_arrays(images[:58], labels[:58], validation=0.15, test=(images[58:], labels[58:]))


def optimizer(steps, rate=0.05):
    return jaxcnn.training.make_optimizer("sgd", rate, steps=steps, accumulate=4)


def fit(out=None, **changes):
    """Three epochs of six steps, with a checkpoint after each call."""
    settings = {"model": MODEL, "data": dataset(), "optimizer": optimizer, "epochs": 3, "batch_size": 8}
    settings |= {"augment": data.Augmentation(flip=0.5), "average": 0.5, "keep_best": True}
    settings |= {"monitor": "val_loss", "devices": 1, "checkpoint_minutes": 0, "verbose": False}
    return jaxcnn.fit(**settings | changes, out=out)


def sweep(out=None, **changes):
    """Twelve members: three settings, two seeds and two folds, of which the best go on to a second epoch."""
    settings = {"grid": {"rate": [0.05, 1e-4, 3e38]}, "seeds": 2, "folds": 2, "halving": 2, "epochs": 2}
    settings |= {"batch_size": 8, "keep_best": True, "verbose": False} | changes
    return jaxcnn.sweep(lambda hp: (MODEL, optax.sgd(hp["rate"])), dataset(), out=out, **settings)


def signal_at(number, event, text):
    """Signal this process when Python is first about to do `event` to a path that holds `text`."""
    pending = [number]

    def hook(name, arguments):
        if name == event and text in str(arguments[0]) and pending:
            os.kill(os.getpid(), pending.pop())

    sys.addaudithook(hook)


def join(port, host):
    """Become one of two hosts with two devices each, which stream their shares. All on loopback."""
    jax.config.update("jax_num_cpu_devices", 2)
    loopback.join(port, host)
    limit, feeds.DEVICE_BYTES = feeds.DEVICE_BYTES, 0
    gather, widths = data.ArraySplit.gather, []
    data.ArraySplit.gather = lambda self, rows: widths.append(rows.shape[1]) or gather(self, rows)

    def callback(run):
        print(f"read {max(widths[-2:])} of 8", flush=True)  # in training and in validation
        feeds.DEVICE_BYTES = limit  # the later epochs keep the data on the devices

    return {"devices": None, "callback": callback}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("out")
    parser.add_argument("--signal", nargs=3, metavar=("NAME", "EVENT", "TEXT"))
    parser.add_argument("--file-limit", type=int)
    parser.add_argument("--host", nargs=2, type=int, metavar=("PORT", "INDEX"))
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--sweep", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_default_matmul_precision", "highest")
    jax.config.update("jax_num_cpu_devices", options.devices)
    changes = join(*options.host) if options.host else {"devices": None}
    if options.signal:
        signal_at(signal.Signals[options.signal[0]], *options.signal[1:])
    if options.file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (options.file_limit, options.file_limit))
    if options.sweep:
        print(sweep(options.out, resume=True).rows, sweep(halving=None).rows[0], sep="\n")
    else:
        fit(options.out, resume=True, **changes)


if __name__ == "__main__":
    main()
