"""Several devices and hosts give one device's results, BatchNorm, dropout and augmentation included."""

import signal
import socket

import jax
import numpy as np
import optax

import jaxcnn
from jaxcnn import nn
from tests.training import job


def test_a_run_moves_from_four_devices_to_two(tmp_path, start_job, assert_like_whole_run):
    process = start_job(tmp_path, "--devices", 4, "--signal", "SIGTERM", "os.rename", "curves.png")
    assert process.wait(300) == 128 + signal.SIGTERM, process.stdout.read()
    job.fit(tmp_path, resume=True, devices=None, checkpoint_minutes=5)
    assert_like_whole_run(tmp_path, atol=1e-5)


def test_two_hosts_each_read_half(tmp_path, start_job, assert_like_whole_run):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for process in [start_job(tmp_path, "--host", port, host) for host in range(2)]:
        output, _ = process.communicate(timeout=300)
        assert (process.returncode, output.count("read 4 of 8")) == (0, 3), output
    assert_like_whole_run(tmp_path, atol=1e-5)


def test_every_device_works_on_its_part_even_of_an_uneven_batch():
    shardings = []

    def watch(x):
        jax.debug.inspect_array_sharding(x, callback=shardings.append)
        return x

    x = np.random.default_rng(0).normal(size=(11, 3)).astype("float32")
    batches = [(x[:6], x[:6, 0]), (x[6:], x[6:, 0])]
    one, every = (
        jaxcnn.fit(
            nn.Sequential(*first, nn.BatchNorm(), nn.Dense(1)), batches, optax.sgd(0.1), devices=devices
        )
        for first, devices in [((), 1), ([nn.Lambda(watch)], None)]
    )
    assert shardings[0].shard_shape((2 * jax.device_count(), 3)) == (2, 3)
    np.testing.assert_allclose(every.trained.predict(x), one.trained.predict(x), atol=1e-5)
