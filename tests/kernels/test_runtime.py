"""The kernels as XLA calls them: where they are used, and under threads, devices and errors."""

import concurrent.futures
import functools
import re
import shutil
import subprocess
from unittest import mock

import jax
import jax.numpy as jnp
import numba
import numpy as np
import optax
import pytest

import jaxcnn
from jaxcnn import kernels, nn, ops
from jaxcnn.kernels.rows import reduce
from jaxcnn.kernels.runtime import compiling, ffi
from jaxcnn.kernels.runtime.launching import launch
from jaxcnn.training import Trainer

CPUS = jax.devices("cpu")
MODEL = nn.Sequential(nn.Conv(32, 3), nn.BatchNorm(), nn.ReLU(), nn.MaxPool(2), nn.Conv(32, 3), nn.Flatten())
X = np.random.default_rng(0).standard_normal((16, 16, 16, 3), np.float32)


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(CPUS[0]):
        yield


def test_the_backend_is_part_of_the_cache_key():
    function = jax.jit(lambda x: ops.conv(x, jnp.ones((3, 3, 3, 4))))
    assert "jaxcnn_" in function.lower(X).as_text()
    with jaxcnn.backend("xla"):
        assert "jaxcnn_" not in function.lower(X).as_text()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_gets_plain_convolutions(platform):
    trainer = Trainer(MODEL, optax.sgd(0.1))
    state = jax.eval_shape(trainer.init, jax.random.key(0), X)
    traced = jax.jit(trainer.step).trace(state, (X, np.zeros(len(X), np.int32)))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.convolution" in text
    assert "custom_call" not in text


def test_threads_and_devices_get_the_same_bits():
    params, state = MODEL.init(jax.random.key(0), X)
    gradient = jax.jit(jax.grad(lambda p, x: (MODEL.apply(p, state, x, train=True)[0] ** 2).sum()))

    def run(index):
        return jax.device_get(gradient(*jax.device_put((params, X), CPUS[index % len(CPUS)])))

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        first, *others = pool.map(run, range(48))
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, first, other)


def test_running_out_of_memory_is_an_error():
    resource = pytest.importorskip("resource")
    if not shutil.which("prlimit"):
        pytest.skip("only Linux enforces the limit")
    plan = reduce.Rows(2, 8, 8)
    greedy = jax.jit(lambda x: launch(reduce.add_rows, plan, [x], [(8,)], tasks=1, scratch=2**31 - 1))
    greedy, x = greedy.lower(np.ones((2, 8), np.float32)).compile(), jnp.ones((2, 8))
    with open("/proc/self/statm") as file:
        in_use = int(file.read().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**32, before[1]))
    try:
        with pytest.raises(jax.errors.JaxRuntimeError, match="Use a smaller batch"):
            jax.block_until_ready(greedy(x))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a compiler")
def test_the_structs_have_the_offsets_that_a_compiler_gives_them(tmp_path):
    lines = ["#include <cstddef>", '#include "xla/ffi/api/c_api.h"']
    for names, struct in ffi.STRUCTS.items():
        name = re.search(rf"struct ({names}) {{", ffi.header())[1]
        fields = [(field, entry[1]) for field, entry in struct.fields.items() if field[0] != "_"]
        lines += [f"static_assert(offsetof({name}, {field}) == {offset});" for field, offset in fields]
    lines += [f"static_assert(XLA_FFI_Extension_Metadata == {ffi.METADATA_EXTENSION});"]
    lines += [f"static_assert(XLA_FFI_Error_Code_RESOURCE_EXHAUSTED == {ffi.RESOURCE_EXHAUSTED});"]
    lines += [f"static_assert(XLA_FFI_DataType_BF16 == {ffi.BFLOAT16});"]
    (tmp_path / "check.cc").write_text("\n".join(lines))
    command = ["c++", "-std=c++17", "-fsyntax-only", "-w", "-I", jax.ffi.include_dir(), tmp_path / "check.cc"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_jaxlib_that_refuses_our_version_leaves_the_work_to_xla_with_one_warning():
    refusal = jax.errors.JaxRuntimeError("INVALID_ARGUMENT: the handler's API version is incompatible")
    with (
        mock.patch.object(jax.ffi, "register_ffi_target", side_effect=refusal),
        mock.patch.object(compiling, "_targets", {}),
        mock.patch.object(kernels, "_available", functools.cache(kernels._available.__wrapped__)),
        pytest.warns(UserWarning, match="using XLA.*API version") as warned,
    ):
        lowered = jax.jit(lambda x: ops.max_pool(ops.conv(x, jnp.ones((1, 1, 3, 1))), 1)).lower(X)
    assert len(warned) == 1
    np.testing.assert_allclose(lowered.compile()(X), X.sum(-1, keepdims=True), atol=1e-5)


@pytest.mark.parametrize(
    ("suffix", "spoil"),
    [("nbi", lambda data: b""), ("nbc", lambda data: data[:999] + bytes(999) + data[1998:])],
)
def test_a_damaged_cache_file_is_compiled_again(tmp_path, suffix, spoil):
    def triple(number: int) -> int:
        return 3 * number

    with mock.patch.object(numba.config, "CACHE_DIR", str(tmp_path)):
        build = functools.partial(compiling.compiled.__wrapped__, triple)
        assert [build().cache_hits for _ in range(2)] == [0, 1]
        (file,) = tmp_path.rglob(f"*.{suffix}")
        file.write_bytes(spoil(file.read_bytes()))
        assert [(again := build()).cache_hits for _ in range(2)] == [0, 1]
    assert again.ctypes(5) == 15


@pytest.mark.parametrize(("old", "new"), [("API_MAJOR 0", "API_MAJOR 1"), ("int64_t rank;", "")])
def test_another_layout_is_refused(old, new):
    with pytest.raises(NotImplementedError, match="this jaxlib has another"):
        ffi.check(ffi.header().replace(old, new))
