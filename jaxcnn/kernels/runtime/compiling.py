"""From a Python function to a target that XLA can call: compile it, cache it and register it."""

import contextlib
import ctypes
import functools
import hashlib
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core import event
from numba.core.caching import FunctionCache

from jaxcnn.cores import CORES
from jaxcnn.kernels.runtime import ffi, workers
from jaxcnn.kernels.simd.memory import WORD, Floats, Halves, signature
from jaxcnn.kernels.simd.target import TARGET

_compiling = threading.RLock()
_targets: dict[str, Any] = {}  # XLA holds the addresses of their machine code for the life of the process


def load() -> None:
    """Make sure that this process can run kernels."""
    if numba.config.DISABLE_JIT:
        raise NotImplementedError("NUMBA_DISABLE_JIT is set")
    ffi.check(ffi.header())
    target(nothing, narrow=False)


def nothing() -> None:
    """A kernel by which to ask whether XLA takes ours."""


def target(function: Callable[..., None], narrow: bool) -> str:
    """The name by which XLA calls a kernel, whose `Maps` are bfloat16 if `narrow`."""
    name = _name(function, narrow)
    with _compiling, event.install_listener("numba:run_pass", _NOTICE):
        if name not in _targets:
            # numba cannot cache code that holds an address, so a stub made here binds the kernel's.
            stub = ir.Function(ir.Module(), ir.FunctionType(WORD, [WORD]), name)
            builder, kind = ir.IRBuilder(stub.append_basic_block()), ir.FunctionType(WORD, [WORD] * 5)
            handle = builder.inttoptr(WORD(compiled(workers.handle).address), kind.as_pointer())
            bound = compiled(function, narrow).address, compiled(workers.help_out).address, CORES, _key()
            builder.ret(builder.call(handle, [*stub.args, *map(WORD, bound)]))
            machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(stub.module)), machine)
            _register(name, engine.get_function_address(name))
            _targets[name] = engine
    return name


@functools.cache
def _key() -> int:
    """Under which each thread keeps its scratch memory."""
    libc, key = ctypes.CDLL(None), ctypes.c_ulong()
    if libc.pthread_key_create(ctypes.byref(key), libc.free):
        raise OSError("no key is left for thread-local memory")
    return key.value


def _register(name: str, address: int) -> None:
    jax.devices("cpu")  # until XLA has started, JAX would put the call off, and its error with it
    try:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), "cpu")
    except jax.errors.JaxRuntimeError as error:
        raise NotImplementedError(f"this jaxlib refuses them: {error}") from error


@functools.cache
def compiled(function: Callable[..., Any], narrow: bool = False) -> Any:
    """A function's machine code, as a numba `CFunc`."""
    # numba notices changes to the function's own file only, so the cache entry's name carries the rest.
    function.__qualname__ = _name(function, narrow)
    typed = signature(function, Halves if narrow else Floats)
    try:
        with _checked_cache(function):
            return numba.cfunc(typed, error_model="numpy", cache=True)(function)
    except RuntimeError, OSError:  # no folder can be written
        return numba.cfunc(typed, error_model="numpy")(function)


@contextlib.contextmanager
def _checked_cache(function: Callable[..., Any]) -> Iterator[None]:
    """numba would run a damaged cache file. So each gets a hash, and one that lacks or fails it goes."""
    folder, pattern = Path(FunctionCache(function).cache_path), f"*.{function.__qualname__}-*.nb[ic]"

    def hash_of(file: Path) -> Path:
        return file.with_name(f"{file.name}.{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}")

    for file in folder.glob(pattern):
        if not hash_of(file).exists():
            file.unlink(missing_ok=True)
    yield
    for file in folder.glob(pattern):
        with contextlib.suppress(OSError):  # another process has just taken it away
            hash_of(file).touch()


def _name(function: Callable[..., Any], narrow: bool) -> str:
    return f"jaxcnn_{function.__name__}_{TARGET}_{'bf16' if narrow else 'f32'}_{_source_digest()}"


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]


class _Notice(event.Listener):
    """Explains the wait when numba starts to compile."""

    given = False

    def on_start(self, event: Any) -> None:
        if not self.given:
            print("jaxcnn: compiling the CPU kernels, which takes about 15 s, once.", file=sys.stderr)
        self.given = True

    def on_end(self, event: Any) -> None:
        pass


_NOTICE = _Notice()
