"""Several devices and hosts give one device's results, BatchNorm, dropout and augmentation included."""

import ast
import signal

import jax
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcnn
from benchmarks.loopback import free_port
from jaxcnn import nn
from jaxcnn.training.devices import make_mesh
from tests.compiler.common import assert_gradients_close
from tests.ops.oracle import assert_close
from tests.training import job


@pytest.mark.slow
def test_a_run_moves_from_four_devices_to_two(tmp_path, start_job, assert_like_whole_run):
    process = start_job(tmp_path, "--devices", 4, "--signal", "SIGTERM", "os.rename", "curves.png")
    assert process.wait(300) == 128 + signal.SIGTERM, process.stdout.read()
    job.fit(tmp_path, resume=True, devices=None, checkpoint_minutes=5)
    assert_like_whole_run(tmp_path, atol=1e-5)


@pytest.mark.thorough
def test_two_hosts_each_read_half(tmp_path, start_job, assert_like_whole_run):
    port = free_port()
    for process in [start_job(tmp_path, "--host", port, host) for host in range(2)]:
        output, _ = process.communicate(timeout=300)
        assert (process.returncode, output.count("read 4 of 8")) == (0, 3), output
    assert_like_whole_run(tmp_path, atol=1e-5)


@pytest.mark.slow
def test_a_sweep_spreads_over_two_hosts_which_stop_and_resume_together(tmp_path, start_job):
    def run(*arguments):
        port = free_port()
        hosts = [start_job(tmp_path, "--sweep", "--host", port, host, *arguments) for host in range(2)]
        return [(process.communicate(timeout=200)[0], process.returncode) for process in hosts]

    for output, status in run("--signal", "SIGTERM", "os.rename", "members/1/"):  # which only host 0 does
        assert status == 128 + signal.SIGTERM, output
    alone = job.sweep(devices=1)
    for output, status in run():
        assert status == 0, output
        rows, best = (ast.literal_eval(line) for line in output.splitlines() if "'rank'" in line)
        assert [*rows, best] == [pytest.approx(row, abs=1e-4) for row in [*alone.rows, alone.rows[0]]]
    x = job.dataset().test.inputs
    np.testing.assert_allclose(jaxcnn.load(tmp_path / "model").predict(x), alone.best.predict(x), atol=1e-4)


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


def test_each_cpu_device_runs_the_kernels_on_its_share_alone():
    model = nn.Sequential(
        nn.Conv(4, 2), nn.BatchNorm(), nn.ReLU(), nn.MaxPool(2),
        nn.Residual(nn.Sequential(nn.Conv(4, 3), nn.BatchNorm(), nn.SiLU(), nn.Conv(4, 1))),
        nn.GroupNorm(2), nn.SqueezeExcite(2), nn.AvgPool(2), nn.LayerNorm(), nn.Flatten(), nn.Dense(3),
    )  # fmt: skip
    x = (
        np.random.default_rng(0)
        .normal(np.arange(14)[:, None, None, None], size=(14, 8, 8, 3))
        .astype("float32")
    )
    params, state = jax.jit(model.init)(jax.random.key(0), x)

    def step(params, x):
        y, pull_back, new_state = jax.vjp(
            lambda p: model.apply(p, state, x, train=True), params, has_aux=True
        )
        return y, new_state, pull_back(jax.numpy.cos(y))

    def compiled(count):
        mesh = make_mesh(jax.devices("cpu")[:count])
        args = jax.device_put((params, x), (NamedSharding(mesh, P()), NamedSharding(mesh, P("batch"))))
        program = jax.jit(step).lower(*args).compile()
        return program(*args), [line for line in program.as_text().splitlines() if 'target="jaxcnn_' in line]

    with jax.default_device(jax.devices("cpu")[0]):
        (one, _), (two, calls) = compiled(1), compiled(2)
    assert_close(two[:2], one[:2])
    assert_gradients_close(two[2], one[2], 1e-4)
    assert any("f32[7,8,8,4]" in call for call in calls)
    assert not [call for call in calls if "f32[14," in call]
