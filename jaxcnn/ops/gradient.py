"""Reverse mode through a hand-written kernel, for ops that are not linear.

Differentiating such an op gives a `Tangent`, which JAX transposes into a `Gradient`. Both are defined by
differentiating the op's own definition, so forward mode and higher derivatives need no further code.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import ad

from jaxcnn.ops.primitive import Arrays, Op, Sparse, function_of, selected


class OpWithGradient(Op):
    """An op with a kernel for its gradient.

    Its first result is its value. Any others are notes, which have no derivative. Those that `kernel` leaves
    for `gradient_kernel` alone, `define` may fill with zeros.
    """

    def gradient_kernel(
        self, args: Arrays, notes: Arrays, cotangent: Array, moving: Sequence[bool]
    ) -> Sparse:
        """The cotangent of every argument, on the CPU. Only those of the moving ones are used."""
        raise NotImplementedError

    def define_gradient(self, args: Arrays, cotangent: Array, moving: Sequence[bool]) -> Arrays:
        """The cotangents of the moving arguments, in lax. An op may know a faster form than the default."""
        function = function_of(moving, self.differentiable, args)
        # XLA merges this forward pass with the one that has run.
        return jax.vjp(lambda *moving: function(*moving)[0], *selected(moving, args))[1](cotangent)

    def jvp(self, args: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        value, *notes = self(*args)
        moving = tuple(tangent is not None for tangent in tangents)
        change = Tangent(self, moving)(*args, *notes, *selected(moving, tangents))
        return [value, *notes], [*change, *[None] * len(notes)]


@dataclasses.dataclass(frozen=True)
class Tangent(Op):
    """(arguments, notes, tangents of the moving arguments) -> the value's tangent."""

    op: OpWithGradient
    moving: tuple[bool, ...]

    def define(self, *args: Array) -> Arrays:
        primals, tangents = args[: len(self.moving)], args[-sum(self.moving) :]
        function = function_of(self.moving, self.op.differentiable, primals)
        return jax.jvp(function, selected(self.moving, primals), list(tangents))[1][:1]

    def result_types(self, *types: Any) -> Sequence[Any]:
        return self.op.result_types(*types[: len(self.moving)])[:1]

    def transpose(self, cotangents: Sparse, args: Sequence[Any]) -> Sparse:
        known, tangents = args[: -sum(self.moving)], args[-sum(self.moving) :]
        gradients = Gradient(self.op, self.moving)(*known, *cotangents)
        pairs = zip(gradients, tangents, strict=True)
        return [None] * len(known) + [grad if ad.is_undefined_primal(t) else None for grad, t in pairs]


@dataclasses.dataclass(frozen=True)
class Gradient(Op):
    """(arguments, notes, the value's cotangent) -> the cotangents of the moving arguments."""

    op: OpWithGradient
    moving: tuple[bool, ...]

    @property
    def stages(self) -> list[str]:
        return [f"gradient of {', '.join(self.op.stages)}"]

    def define(self, *args: Array) -> Arrays:
        return self.op.define_gradient(args[: len(self.moving)], args[-1], self.moving)

    def differentiable(self, *args: Array) -> Arrays:
        return OpWithGradient.define_gradient(self.op, args[: len(self.moving)], args[-1], self.moving)

    def batched(self, *types: Any) -> Sequence[bool] | None:
        own = self.op.batched(*types[: len(self.moving)])
        return own and [*own, *(t.ndim > 1 for t in types[len(self.moving) :])]

    def kernel(self, *args: Array) -> Arrays:
        count = len(self.moving)
        return selected(
            self.moving, self.op.gradient_kernel(args[:count], args[count:-1], args[-1], self.moving)
        )

    def result_types(self, *types: Any) -> Sequence[Any]:
        return selected(self.moving, types[: len(self.moving)])
