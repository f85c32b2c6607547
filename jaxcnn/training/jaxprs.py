"""Looking into a traced program."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxcnn import compiler


@compiler.without_precomputing()  # packed weights depend on the machine
def traced(function: Callable[..., Any], *args: Any) -> Any:
    """The closed jaxpr of a function, for arguments with the shapes and dtypes of these."""
    return jax.make_jaxpr(function)(*jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args))


def nested(program: Any) -> Iterator[Any]:
    """A jaxpr, and all those inside it."""
    yield program
    for equation in program.eqns:
        for inner in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner, "eqns"):
                yield from nested(inner)


def constants(program: Any) -> list[Any]:
    """Every array that a jaxpr holds, at any depth. Its text leaves out the large ones."""
    found: list[Any] = []
    for each in nested(program):
        found += getattr(each, "consts", ())
        found += [atom.val for equation in each.eqns for atom in equation.invars if hasattr(atom, "val")]
    return found
