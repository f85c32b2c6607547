"""Reading a traced program: where its layers begin and end, and what they cost."""

import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params

from jaxcnn.compiler.graph import CALLS, called
from jaxcnn.ops.convolution import KERNEL, OUTPUT, Convolution

MARK = "jaxcnn layer "  # then "+" or "-", for its start or its end, and its number


def mark_of(equation: JaxprEqn) -> str | None:
    """The mark that an equation carries, if it is a `checkpoint_name` of ours."""
    name = equation.params["name"] if equation.primitive.name == "name" else ""
    return name.removeprefix(MARK) if name.startswith(MARK) else None


def body_of(equation: JaxprEqn) -> ClosedJaxpr | None:
    """The program that an equation calls once on its own operands, if that is all it does."""
    if equation.primitive.name == "jaxcnn":
        return jax.make_jaxpr(equation.params["op"].define_for_cpu)(*(var.aval for var in equation.invars))
    if equation.primitive.name not in CALLS:
        return None
    body = called(equation.params)
    return body if hasattr(body, "consts") else ClosedJaxpr(body, ())


def multiply_adds(program: ClosedJaxpr) -> dict[int, int | None]:
    """By layer number, those of its convolutions and matrix products; None if they depend on the data."""
    totals: dict[int, Any] = {}
    running: set[int] = set()
    for event in _events(program.jaxpr, 1):
        if isinstance(event, str):
            totals.setdefault(number := int(event[1:]), 0)
            running ^= {number}
        else:
            for number in running:
                totals[number] += event
    return {number: None if math.isnan(total) else total for number, total in totals.items()}


def _events(program: Any, repeats: float) -> Iterator[str | float]:
    """Marks and counts of multiply-adds, in order. NaN is an unknown count."""
    for equation in program.eqns:
        name, settings = equation.primitive.name, equation.params
        shapes = [getattr(var.aval, "shape", ()) for var in (*equation.invars, *equation.outvars)]
        if mark := mark_of(equation):
            yield mark
        elif isinstance(op := settings.get("op"), Convolution):
            arrays = dict(zip((*op.roles, op.solve_for), shapes, strict=True))
            yield repeats * math.prod(arrays[OUTPUT][:-1]) * math.prod(arrays[KERNEL])
        elif name == "conv_general_dilated":
            taps = math.prod(shapes[1]) // shapes[1][settings["dimension_numbers"].rhs_spec[0]]
            yield repeats * math.prod(shapes[2]) * taps // math.prod(settings["lhs_dilation"])
        elif name == "dot_general":
            (summed, _), _ = settings["dimension_numbers"]
            yield repeats * math.prod(shapes[2]) * math.prod(shapes[0][axis] for axis in summed)
        elif body := body_of(equation):
            yield from _events(body.jaxpr, repeats)
        else:
            for inner in jaxprs_in_params(settings):
                yield from _events(inner, repeats * (settings["length"] if name == "scan" else math.nan))
