"""From a Python function to a call in an XLA program: compile it, cache it, register it and launch it."""

import contextlib
import ctypes
import functools
import hashlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import llvmlite.binding as llvm
import numba
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from llvmlite import ir
from numba.core import event
from numba.core.caching import FunctionCache

from jaxcnn.cores import CORES
from jaxcnn.kernels import ffi, workers
from jaxcnn.kernels.host import TARGET
from jaxcnn.kernels.memory import WORD, layout, signature
from jaxcnn.window import Shape

KERNELS: list[Callable[..., None]] = []
ABSENT = np.zeros(1, np.float32)  # stands in for an operand that the plan tells a kernel not to read

_loading = threading.Lock()
_machine_code: list[Any] = []  # XLA holds its addresses for the life of the process


def kernel(function: Callable[..., None]) -> Any:
    """Declare `function(task, memo, scratch, plan, *operands, *results)`, which does one task of a call.

    Tasks run in any order on any thread, and write separate parts of the results. `scratch` is the
    thread's own. `memo[0]` starts at -1, and lets a task tell the thread's next what it left in `scratch`.
    """
    KERNELS.append(function)
    return function


def launch(
    function: Callable[..., None],
    plan: Any,
    operands: Sequence[ArrayLike],
    results: Sequence[Shape],
    *,
    tasks: int,
    scratch: int = 0,
    in_place: bool = False,
) -> Sequence[Array]:
    """Trace a call that runs `tasks` tasks, with `scratch` floats for each thread.

    If `in_place`, the first result takes the first operand's memory.
    """
    record = np.array(((tasks, scratch), plan), [("header", workers.HEADER), ("plan", layout(type(plan)))])
    types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in results]
    method, aliases = ("broadcast_all", {1: 0}) if in_place else ("expand_dims", {})
    call = jax.ffi.ffi_call(_name(function), types, vmap_method=method, input_output_aliases=aliases)
    with jax.named_scope(function.__name__):  # for profiles and `explain`
        return call(np.frombuffer(record.tobytes(), np.int32), *operands)


def load() -> None:
    """Compile the kernels, or read them from numba's cache, and make them known to XLA."""
    if numba.config.DISABLE_JIT:
        raise NotImplementedError("NUMBA_DISABLE_JIT is set")
    ffi.check(ffi.header())
    with _loading, event.install_listener("numba:run_pass", _Notice()):
        if _machine_code:
            return
        module = ir.Module()
        handle, helper = compiled(workers.handle).address, compiled(workers.help_out).address
        libc, key = ctypes.CDLL(None), ctypes.c_ulong()
        if libc.pthread_key_create(ctypes.byref(key), libc.free):
            raise OSError("no key is left for thread-local memory")
        for function in KERNELS:
            # numba cannot cache code that holds an address, so a stub made here binds each kernel's.
            stub = ir.Function(module, ir.FunctionType(WORD, [WORD]), _name(function))
            builder = ir.IRBuilder(stub.append_basic_block())
            target = builder.inttoptr(WORD(handle), ir.FunctionType(WORD, [WORD] * 5).as_pointer())
            bound = map(WORD, (compiled(function).address, helper, CORES, key.value))
            builder.ret(builder.call(target, [*stub.args, *bound]))
        machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
        for name in map(_name, KERNELS):
            _register(name, engine.get_function_address(name))
        _machine_code.append(engine)


def _register(name: str, address: int) -> None:
    jax.devices("cpu")  # until XLA has started, JAX would put the call off, and its error with it
    try:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), "cpu")
    except jax.errors.JaxRuntimeError as error:
        raise NotImplementedError(f"this jaxlib refuses them: {error}") from error


@functools.cache
def compiled(function: Callable[..., Any]) -> Any:
    """A function's machine code, as a numba `CFunc`."""
    # numba notices changes to the function's own file only, so the cache entry's name carries the rest.
    function.__qualname__ = _name(function)
    try:
        with _checked_cache(function):
            return numba.cfunc(signature(function), error_model="numpy", cache=True)(function)
    except (RuntimeError, OSError):  # no folder can be written
        return numba.cfunc(signature(function), error_model="numpy")(function)


@contextlib.contextmanager
def _checked_cache(function: Callable[..., Any]) -> Iterator[None]:
    """numba would run a damaged cache file. So each gets a hash, and one that lacks or fails it goes."""
    folder, pattern = Path(FunctionCache(function).cache_path), f"*.{_name(function)}-*.nb[ic]"

    def hash_of(file: Path) -> Path:
        return file.with_name(f"{file.name}.{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}")

    for file in folder.glob(pattern):
        if not hash_of(file).exists():
            file.unlink(missing_ok=True)
    yield
    for file in folder.glob(pattern):
        with contextlib.suppress(OSError):  # another process has just taken it away
            hash_of(file).touch()


def _name(function: Callable[..., Any]) -> str:
    return f"jaxcnn_{function.__name__}_{TARGET}_{_source_digest()}"


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]


class _Notice(event.Listener):
    """Explains the wait when numba starts to compile."""

    given = False

    def on_start(self, event: Any) -> None:
        if not self.given:
            print("jaxcnn: compiling the CPU kernels, which takes about 10 s, once.", file=sys.stderr)
        self.given = True

    def on_end(self, event: Any) -> None:
        pass
