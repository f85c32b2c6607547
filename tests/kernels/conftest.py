"""Run the kernels outside XLA, on buffers that touch unreadable pages: a stray access kills the process."""

import contextlib
import ctypes
import mmap
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcnn.kernels import catalogue
from jaxcnn.kernels.runtime import compiling, workers

libc = ctypes.CDLL(None)
GUARD = 256 * mmap.PAGESIZE


def guarded(array, at_end):
    """A copy that ends, or starts, exactly at a guard zone."""
    size = -(-max(array.nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * GUARD), np.uint8)
    for offset in (0, GUARD + size):
        assert libc.mprotect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(GUARD), 0) == 0
    start = GUARD + (size - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run_between_guards(machine_code, types, input_output_aliases, **_):
    def run(operands, at_end):
        copies = [guarded(operand, at_end) for operand in operands]
        tasks, scratch_size = copies[0][:2]
        # NaN shows up any cell that is read before it is written, or never written.
        scratch, *results = (
            guarded(np.full(t.shape, np.nan, t.dtype), at_end)
            for t in [jax.ShapeDtypeStruct((scratch_size,), np.float32), *types]
        )
        for operand, result in input_output_aliases.items():  # in place, as XLA would run it
            results[result] = copies[operand]
        memo = np.array([-1], np.int32)
        addresses = [array.ctypes.data for array in (memo, scratch, *copies, *results)]
        addresses[2] += workers.HEADER.itemsize
        task = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (1 + len(addresses)))(machine_code.address)
        for number in range(tasks)[:: 1 if at_end else -1]:
            task(number, *addresses)
        for index, (copy, operand) in enumerate(zip(copies, operands, strict=True)):
            if index not in input_output_aliases:
                assert copy.tobytes() == operand.tobytes(), "a kernel wrote to an operand"
        return [np.array(result) for result in results]

    def call(*operands):
        first, second = (
            run([np.asarray(operand) for operand in operands], at_end) for at_end in (True, False)
        )
        for a, b in zip(first, second, strict=True):
            np.testing.assert_array_equal(
                np.float32(a), np.float32(b), "the order of the tasks changed the result"
            )
        return first

    return call


@pytest.fixture(scope="session")
def between_guards():
    """A context in which the kernels take and return NumPy arrays."""

    @contextlib.contextmanager
    def context():
        with (
            mock.patch.object(jax.ffi, "ffi_call", run_between_guards),
            mock.patch.object(compiling, "target", compiling.compiled),
            # JAX would compile these for each shape.
            mock.patch.multiple(
                jnp,
                stack=np.stack,
                split=np.split,
                concatenate=np.concatenate,
                pad=np.pad,
                where=np.where,
                ones=np.ones,
            ),
        ):
            yield catalogue

    return context
