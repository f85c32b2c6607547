"""Raw memory for numba code: typed pointers, structs, atomics and calls by address."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

WORD = ir.IntType(64)
STACK = 4  # vectors that go through a long chain of steps together, so that none waits for its last step


class Pointer(types.CPointer):
    """A pointer that can be indexed, and advanced with `+`."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"Pointer({dtype})"


register_model(Pointer)(models.PointerModel)

if TYPE_CHECKING:
    type Floats = Any
    type Halves = Any
    type Maps = Any
    type Ints = Any
    type Words = Any
else:
    Floats, Halves, Ints, Words = map(Pointer, (types.float32, types.uint16, types.int32, types.int64))
    # Either `Floats` or `Halves`, which are bfloat16. What takes it is compiled for each, on first use.
    Maps = types.Opaque("Maps")


@functools.cache
def layout(plan: Any) -> np.dtype:
    """The struct that holds a named tuple of numbers and of other such tuples."""
    numbers = {int: np.int32, bool: np.int32, float: np.float32}
    return np.dtype([(name, numbers.get(t) or layout(t)) for name, t in _annotations(plan)])


def _annotations(thing: Any) -> Any:
    return inspect.get_annotations(thing).items()


@functools.cache
def signature(function: Callable[..., Any], maps: Any = Maps) -> Any:
    """The numba signature that a function's annotations spell. A named tuple is passed as a struct."""

    def convert(annotation: Any) -> Any:
        if isinstance(annotation, types.Type):
            return maps if annotation is Maps else annotation
        simple = {int: types.int64, bool: types.int64, float: types.float32, None: types.none}
        return simple[annotation] if annotation in simple else numba.from_dtype(layout(annotation))

    *args, result = (convert(annotation) for _, annotation in _annotations(function))
    return result(*args)


class Lanes(types.Type):
    """A vector or a mask; or a stack of `STACK` of them, if it names the `single` one."""

    def __init__(self, name: str, llvm_type: Any, single: Any = None) -> None:
        super().__init__(name)
        self.llvm_type, self.single = llvm_type, single
        self.stack: Any = None if single else Lanes(f"{name}s", ir.ArrayType(llvm_type, STACK), self)


register_model(Lanes)(lambda manager, lanes: models.PrimitiveModel(manager, lanes, lanes.llvm_type))


def _is_stack_of(given: Any, wanted: Any) -> bool:
    return isinstance(given, Lanes) and given.single == wanted


def builtin(name: Any, typed: Any, emit: Callable[..., Any]) -> None:
    """Give numba code a function or an operator that is lowered by `emit(context, builder, types, *values)`.

    A result of `Maps` has the type of the first argument. What takes a vector takes a stack of them too, and
    then gives a stack.
    """

    def kind(t: Any) -> Any:
        return types.Integer if isinstance(t, types.Integer | types.Boolean) else t

    def matches(given: Any, wanted: Any) -> bool:
        if wanted is Maps:
            return given in (Floats, Halves)
        return kind(given) == kind(wanted) or _is_stack_of(given, wanted)

    class Typing(AbstractTemplate):
        key = name

        def generic(self, args: Any, keywords: Any) -> Any:
            if len(args) != len(typed.args) or not all(map(matches, args, typed.args, strict=True)):
                return None
            result = args[0] if typed.return_type is Maps else typed.return_type
            if any(map(_is_stack_of, args, typed.args, strict=True)):
                result = result.stack
            pairs = zip(args, typed.args, strict=True)
            return result(*(a if b is Maps or isinstance(b, Lanes) else b for a, b in pairs))

    infer_global(name, types.Function(Typing))

    @lower_builtin(
        name, *(Pointer if t is Maps else Lanes if isinstance(t, Lanes) else t for t in typed.args)
    )
    def lower(context: Any, builder: Any, concrete: Any, values: Any) -> Any:
        value = emit(context, builder, concrete, *values)
        return context.get_dummy_value() if typed.return_type == types.none else value


def instruction(result: Any, *args: Any, name: Any = None) -> Callable[[Any], Any]:
    """Turn `emit(builder, *values)`, which writes LLVM IR, into a function or operator of these types."""

    def define(emit: Callable[..., Any]) -> Any:
        def lower(_: Any, builder: Any, typed: Any, *values: Any) -> Any:
            stacked = list(map(_is_stack_of, typed.args, args, strict=True))
            if not any(stacked):
                return emit(builder, *values)
            pairs = list(zip(values, stacked, strict=True))
            rows = ([builder.extract_value(v, i) if s else v for v, s in pairs] for i in range(STACK))
            return cgutils.pack_array(builder, [emit(builder, *row) for row in rows])

        builtin(name or emit, result(*args), lower)
        return emit

    return define


class _Unoptimised(JITCodeLibrary):
    """LLVM IR, for a kernel to link in. numba would optimise and assemble it again for each caller above."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def routine(function: Any, inline: bool = False) -> Any:
    """Let numba code call a Python function. It is compiled on first use, for its annotated types."""
    compiled: dict[Any, Any] = {}

    def emit(context: Any, builder: Any, typed: Any, *values: Any) -> Any:
        if typed not in compiled:
            flags, library = compiler.Flags(), _Unoptimised(context.codegen(), function.__name__)
            flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
            flags.error_model, flags.forceinline = "numpy", inline
            compiled[typed] = compiler.compile_extra(
                context.typing_context, context, function, typed.args, typed.return_type, flags, {}, library
            )
        context.add_linking_libs([compiled[typed].library])
        callee = context.declare_function(builder.module, compiled[typed].fndesc)
        return context.call_conv.call_function(builder, callee, typed.return_type, typed.args, values)[1]

    builtin(function, signature(function), emit)
    return function


inline = functools.partial(routine, inline=True)

for _pointer in (Floats, Halves, Ints, Words):
    instruction(_pointer, _pointer, types.int64, name=operator.add)(lambda builder, p, n: builder.gep(p, [n]))


def holds_halves(pointer: Any) -> bool:
    """Whether an LLVM value is of `Halves`."""
    return pointer.type.pointee == ir.IntType(16)


@instruction(types.int64, Maps)
def item_size(builder: Any, pointer: Any) -> Any:
    """In bytes."""
    return WORD(2 if holds_halves(pointer) else 4)


@instruction(Maps, Maps, Floats)
def like(builder: Any, model: Any, pointer: Any) -> Any:
    """The memory at `pointer`, as values of the `model`'s type."""
    return builder.bitcast(pointer, model.type)


@instruction(Floats, Maps)
def as_floats(builder: Any, pointer: Any) -> Any:
    """The same memory, in which a pair of `Halves` counts as one float."""
    return builder.bitcast(pointer, ir.FloatType().as_pointer())


@instruction(Ints, Floats)
def as_ints(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, ir.IntType(32).as_pointer())


@intrinsic
def at(_: Any, address: Any, kind: Any) -> Any:
    """The memory at an address, as a struct (a NumPy dtype) or as a pointer."""
    result = kind.dtype if isinstance(kind, types.DType) else kind.instance_type

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.int64, kind), emit


@intrinsic
def address_of(_: Any, memory: Any) -> Any:
    """Where a struct or a pointer's target lies."""
    return types.int64(memory), lambda context, builder, _, values: builder.ptrtoint(values[0], WORD)


@intrinsic
def local(_: Any, struct: Any) -> Any:
    """A struct on the stack, filled with zeros."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = cgutils.alloca_once(builder, ir.ArrayType(WORD, -(-struct.dtype.size // 8)), zfill=True)
        return builder.bitcast(words, context.get_value_type(struct.dtype))

    return struct.dtype(struct), emit


@intrinsic
def call(_: Any, function: Any, args: Any) -> Any:
    """Call the C function at an address with a tuple of words, and return a word."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = cgutils.unpack_tuple(builder, values[1])
        pointer = ir.FunctionType(WORD, [WORD] * len(words)).as_pointer()
        return builder.call(builder.inttoptr(values[0], pointer), words)

    return types.int64(types.int64, types.UniTuple(types.int64, len(args))), emit


def caller_of(count: int) -> Any:
    """A function that calls the C function at an address with the first `count` words of an array."""

    @instruction(types.none, types.int64, Words)
    def call_with(builder: Any, function: Any, args: Any) -> None:
        pointer = builder.inttoptr(function, ir.FunctionType(WORD, [WORD] * count).as_pointer())
        builder.call(pointer, [builder.load(builder.gep(args, [WORD(i)])) for i in range(count)])

    return call_with


@instruction(types.int64, Words, types.int64)
def fetch_add(builder: Any, counter: Any, amount: Any) -> Any:
    """Add atomically, and return the value from before."""
    return builder.atomic_rmw("add", counter, amount, "acq_rel")


def libc(name: str, count: int) -> Any:
    """A function of the C library that takes `count` words."""
    return types.ExternalFunction(name, types.int64(*[types.int64] * count))
