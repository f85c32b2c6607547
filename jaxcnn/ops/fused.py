"""Convolutions together with their neighbours, in as few passes over memory as the kernels allow."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array

from jaxcnn import kernels
from jaxcnn.ops.convolution import INPUT, OUTPUT, Convolution
from jaxcnn.ops.epilogue import Epilogue
from jaxcnn.ops.gradient import OpWithGradient
from jaxcnn.ops.moments import Moments, merged_over_devices
from jaxcnn.ops.primitive import Arrays, Op, Sparse


class Stage(NamedTuple):
    """An op that takes the last stage's result, and then `count` arguments of its own."""

    op: Any
    count: int  # type: ignore[assignment]
    depthwise: bool = False


def _with_arguments(stages: Sequence[Stage | None], args: Arrays) -> list[list[Array]]:
    rest = iter(args[1:])
    return [list(itertools.islice(rest, stage.count if stage else 0)) for stage in stages]


def _names(stages: Sequence[Stage | None]) -> list[str]:
    return [name for stage in stages if stage for name in stage.op.stages]


def _in_turn(stages: Sequence[Stage | None], args: Arrays) -> Arrays:
    results = args[:1]
    for stage, own in zip(stages, _with_arguments(stages, args), strict=True):
        if stage and isinstance(stage.op, Moments):
            results = [results[0], *stage.op(results[0])]
        elif stage:
            results = stage.op(results[0], *own)
    return results


@dataclasses.dataclass(frozen=True)
class Pipeline(Op):
    """Convolutions and epilogues in a row, whose arrays nothing else needs; and perhaps the last's moments.

    Without a gradient, an epilogue is best applied as the convolution before it writes. A gradient needs the
    array before an activation but not the one after, so there the next convolution applies it as it reads.
    """

    parts: tuple[Stage, ...]

    @property
    def stages(self) -> list[str]:
        return _names(self.parts)

    def define(self, *args: Array) -> Arrays:
        return _in_turn(self.parts, args)

    def kernel(self, *args: Array) -> Arrays:
        return _in_turn(self.passes(gradient=False), args)

    def differentiable(self, *args: Array) -> Arrays:
        return _in_turn(self.passes(gradient=True), args)

    def simplest(self) -> Op:
        """This op, or its one pass if that serves with a gradient and without."""
        passes = self.passes(gradient=False)
        return passes[0].op if len(passes) == 1 and passes == self.passes(gradient=True) else self

    def passes(self, gradient: bool) -> list[Stage]:
        """The stages, grouped into an op for each pass over memory."""
        stages, passes = list(self.parts), []

        def take(wanted: Any) -> Stage | None:
            return stages.pop(0) if stages and wanted(stages[0].op) else None

        def precedes(op: Op) -> bool:
            return len(stages) > 1 and can_precede(op, stages[1].op)

        def follows(op: Any) -> bool:
            return can_follow(op) and not (gradient and (precedes(op) or not op.only_adds))

        while stages:
            before, conv = take(precedes), stages.pop(0)
            if not isinstance(conv.op, Convolution):
                passes.append(conv)
                continue
            after, measure, expansion = take(follows), take(lambda op: isinstance(op, Moments)), None
            if not (gradient or before) and stages and after and _expands(conv.op, after.op, stages[0]):
                expansion, before, conv = conv, after, stages.pop(0)
                after, measure = take(follows), take(lambda op: isinstance(op, Moments))
            parts = expansion, before, conv, after, measure
            passes.append(Stage(Pass(*parts), sum(part.count for part in parts if part)))
        return passes


def can_precede(op: Op, conv: Op) -> bool:
    """Whether a convolution can apply this op as it reads."""
    is_forward = isinstance(conv, Convolution) and conv.solve_for == OUTPUT
    return is_forward and can_follow(op) and not op.residual  # type: ignore[attr-defined]


def can_follow(op: Op) -> bool:
    """Whether a convolution can apply this op as it writes."""
    return isinstance(op, Epilogue) and not (op.per_example or op.pool)


def _expands(conv: Convolution, between: Epilogue, later: Stage) -> bool:
    return conv.is_pointwise and can_precede(between, later.op) and later.depthwise


@dataclasses.dataclass(frozen=True)
class Pass(OpWithGradient):
    """One call of the convolution kernel. The results are its output and, with `measure`, its moments.

    A depthwise convolution may start with a 1×1 `expansion`. The gradient is for a pass that has none, and
    whose `after` only adds.
    """

    expansion: Stage | None
    before: Stage | None
    conv: Stage
    after: Stage | None
    measure: Stage | None

    @property
    def parts(self) -> list[Stage | None]:
        return [self.expansion, self.before, self.conv, self.after, self.measure]

    @property
    def stages(self) -> list[str]:
        return _names(self.parts)

    def define(self, *args: Array) -> Arrays:
        return _in_turn(self.parts, args)

    def batched(self, *types: Any) -> Sequence[bool]:
        has_residual = bool(self.after and self.after.op.residual)
        return [True, *[False] * (len(types) - 1 - has_residual), *[True] * has_residual]

    def joined(self, shares: Arrays, axis: Any) -> Arrays:
        return merged_over_devices(shares, axis)

    def kernel(self, *args: Array) -> Arrays:
        x, op, (expansion, before, (kernel,), after, _) = (
            args[0],
            self.conv.op,
            _with_arguments(self.parts, args),
        )
        channels = kernel.shape[-2] * op.groups, kernel.shape[-1]
        inputs, outputs = channels[::-1] if op.solve_for == INPUT else channels
        return kernels.conv_forward(
            x, kernel, op.window, op.groups,
            transposed=op.solve_for == INPUT,
            expansion=next(iter(expansion), None),
            before=self.before and self.before.op.for_kernels(x, *before, channels=inputs),
            after=self.after and self.after.op.for_kernels(x, *after, channels=outputs),
            measure=self.measure is not None,
        )  # fmt: skip

    def gradient_kernel(
        self, args: Arrays, notes: Arrays, cotangent: Array, moving: Sequence[bool]
    ) -> Sparse:
        x, op, (_, before, (kernel,), after, _) = args[0], self.conv.op, _with_arguments(self.parts, args)
        # What only adds has a gradient that does not depend on its input, so any array will stand for that.
        d_after = (
            self.after.op.gradient_kernel([cotangent, *after], [], cotangent, ())[1:] if self.after else []
        )
        if op.solve_for == INPUT:
            (d_x,) = kernels.conv_forward(cotangent, kernel, op.window, op.groups)
            return [d_x, kernels.conv_kernel_grad(cotangent, x, op.window, op.groups), *d_after]
        epilogue = self.before and self.before.op.for_kernels(x, *before)
        d_kernel = kernels.conv_kernel_grad(x, cotangent, op.window, op.groups, epilogue)
        *found, zero = kernels.conv_input_grad(
            cotangent, kernel, op.window, op.groups, epilogue and (x, epilogue)
        )
        if moving[0]:  # unless an update in place must follow this last use of the kernel, XLA copies it
            d_kernel += zero
        if self.before:
            found = self.before.op.gradient_before_activation([x, *before], [], *found, spends_x=False)
        return [*found, d_kernel, *d_after]
