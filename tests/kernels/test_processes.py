"""What depends on the process: the cache, the environment, the cores and the memory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from jaxcnn.kernels.simd.target import TARGET

PROGRAM = """
import hashlib, jax, numpy as np
from jaxcnn import nn, ops
x, w = (np.random.default_rng(0).standard_normal(s, np.float32) for s in [(8, 24, 24, 32), (3, 3, 32, 32)])
model, ones = nn.Sequential(nn.Conv(32, 3), nn.BatchNorm(), nn.ReLU(), nn.Conv(32, 3)), np.ones(32, "f")
def apply(x, w):
    conv, norm = {"kernel": w, "bias": ones}, dict.fromkeys(["scale", "bias", "mean", "variance"], ones)
    params = {"conv0": conv, "batch_norm0": norm, "conv1": conv}
    return ops.conv(model.apply(params, params, x, train=True)[0], w)
gradient = jax.jit(lambda x, w: jax.vjp(apply, x, w)[1](x))
print("jaxcnn_" in gradient.lower(x, w).as_text())
print(hashlib.sha256(b"".join(np.asarray(g).tobytes() for g in gradient(x, w))).hexdigest())
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's own calls")


def python(*arguments, **environment):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def usual():
    output = python("-c", PROGRAM).stdout
    assert output.startswith("True")
    return output


@pytest.mark.thorough
@on_linux
def test_a_later_process_compiles_nothing_and_one_core_gives_the_same_bits(usual):
    result = python("-c", "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])" + PROGRAM)
    assert (result.stdout, result.stderr) == (usual, "")


@pytest.mark.thorough
def test_with_nowhere_to_cache_the_kernels_compile_and_say_so(usual):
    # Root can write anywhere, so the test makes numba's probe of each folder fail.
    read_only = "import tempfile\ndef refuse(*args, **options): raise PermissionError\n"
    read_only += "tempfile.TemporaryFile = refuse"
    result = python("-c", read_only + PROGRAM)
    assert result.stdout == usual
    assert result.stderr.count("compiling the CPU kernels") == 1


def test_the_environment_turns_the_kernels_off():
    assert python("-c", PROGRAM, JAXCNN_BACKEND="XLA").stdout.startswith("False")


def test_without_a_bridge_xla_runs_and_says_so_once():
    result = python("-W", "always", "-c", PROGRAM, NUMBA_DISABLE_JIT="1")
    assert result.stdout.startswith("False")
    assert result.stderr.count("jaxcnn is using XLA") == 1


@pytest.mark.thorough
@on_linux
def test_memory_stays_flat_over_100_000_calls():
    program = """
import resource, jax, jax.numpy as jnp
from jaxcnn import ops
def step(_, x):  # two members make two tasks, so that a helper thread takes part
    return jax.vmap(ops.conv)(x, jnp.ones((2, 1, 1, 1, 1)))
run = jax.jit(lambda count, x: jax.lax.fori_loop(0, count, step, x))
for count in 10_000, 100_000:
    run(count, jnp.ones((2, 1, 4, 4, 1))).block_until_ready()
    print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize())
"""
    before, after = map(int, python("-c", program).stdout.split())
    assert after - before < 2 * 2**20


def run_for(target, profile, *tests):
    paths = (str(Path(__file__).parent / test) for test in tests)
    assert (
        " passed" in python("-m", "pytest", *paths, JAXCNN_TARGET=target, HYPOTHESIS_PROFILE=profile).stdout
    )


def test_neons_tiles():
    run_for("neon", "emulated", "test_guard_zones.py::test_grouped_convolution")


@pytest.mark.thorough
@pytest.mark.parametrize("target", [name for name in ("avx2", "avx512bf16") if name != TARGET])
def test_another_target(target):
    run_for(target, "brief", "test_guard_zones.py", "test_bfloat16.py", "test_windows.py")
