"""The ops that do a convolution and its neighbouring steps in one kernel."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from jax import Array

from jaxcnn import kernels
from jaxcnn.ops.convolution import Convolution
from jaxcnn.ops.gradient import OpWithGradient
from jaxcnn.ops.pointwise import Moments, Pointwise
from jaxcnn.ops.primitive import Arrays, Op, Sparse


@dataclasses.dataclass(frozen=True)
class Stages(Op):
    """A `Convolution` and its `Pointwise` in one pass, perhaps after another pair whose first `feeds` it.

    Each op takes the last one's result and its count of further arguments. Differentiation takes them apart,
    since it needs the arrays between them.
    """

    ops: tuple[Any, ...]
    counts: tuple[int, ...]

    def define(self, *args: Array) -> Arrays:
        return functools.reduce(lambda x, stage: stage[0].define(x[0], *stage[1]), self._paired(args), args)

    def differentiable(self, *args: Array) -> Arrays:
        return functools.reduce(lambda x, stage: stage[0](x[0], *stage[1]), self._paired(args), args)

    def kernel(self, *args: Array) -> Arrays:
        *first, (conv, (kernel,)), (pointwise, rest) = self._paired(args)
        options: dict[str, Any] = {"after": pointwise.epilogue(*rest)}
        if first:
            (_, (expansion,)), (pointwise, rest) = first
            options |= {"expansion": expansion, "before": pointwise.epilogue(*rest)}
        return kernels.conv(args[0], kernel, conv.window, conv.groups, **options)

    def _paired(self, args: Arrays) -> list[tuple[Any, Arrays]]:
        rest = iter(args[1:])
        return [(op, list(itertools.islice(rest, n))) for op, n in zip(self.ops, self.counts, strict=True)]


@dataclasses.dataclass(frozen=True)
class PointwiseAndConvolution(OpWithGradient):
    """(x, kernel, the pointwise op's vectors) -> conv(pointwise(x)); if `measure`, its moments are notes."""

    pointwise: Pointwise | None
    conv: Convolution
    measure: bool

    def define(self, *args: Array) -> Arrays:
        (y,) = self.differentiable(*args)
        return [y, *Moments().define(y)] if self.measure else [y]

    def differentiable(self, *args: Array) -> Arrays:
        x, kernel, *vectors = args
        return self.conv(self.pointwise(x, *vectors)[0] if self.pointwise else x, kernel)

    def kernel(self, *args: Array) -> Arrays:
        x, kernel, *vectors = args
        epilogue = self.pointwise and self.pointwise.epilogue(*vectors)
        window, groups = self.conv.window, self.conv.groups
        return kernels.conv(x, kernel, window, groups, before=epilogue, measure=self.measure)

    def gradient_kernel(
        self, args: Arrays, notes: Arrays, cotangent: Array, moving: Sequence[bool]
    ) -> Sparse:
        x, kernel, *vectors = args
        epilogue = self.pointwise and self.pointwise.epilogue(*vectors)
        window, groups = self.conv.window, self.conv.groups
        d_kernel = kernels.conv_kernel_grad(x, cotangent, window, groups, epilogue)
        *found, zero = kernels.conv_input_grad(cotangent, kernel, window, groups, epilogue and (x, epilogue))
        if moving[0]:  # unless an update in place must follow this last use of the kernel, XLA copies it
            d_kernel += zero
        if self.pointwise:
            found = self.pointwise.gradient_before_activation(
                [x, *vectors], [], found[0], found[1], spends_x=False
            )
        return [found[0], d_kernel, *found[1:]]
