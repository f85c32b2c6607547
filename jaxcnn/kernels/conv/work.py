"""A convolution or a gradient of one, as it is asked for and as a method recasts it."""

import dataclasses
import functools
import math
from typing import NamedTuple

from jaxcnn.kernels.conv.blocks import in_blocks
from jaxcnn.kernels.conv.geometry import Reach, Taps, backward_taps, forward_taps, simplified
from jaxcnn.kernels.conv.records import DEPTHWISE, DIRECT, WINOGRAD, Square
from jaxcnn.kernels.conv.transforms import SIDE, SQUARE
from jaxcnn.kernels.conv.widen import widened
from jaxcnn.kernels.sizes import ceil_div
from jaxcnn.window import Shape, Window

OUTPUT, INPUT, KERNEL = range(3)


class Problem(NamedTuple):
    solve_for: int
    window: Window
    batch: int
    groups: int
    inputs: int  # per group, of the convolution itself
    outputs: int
    narrow: bool  # in bfloat16
    is_packed: bool = False  # the weights are packed ahead
    expanded: int = 0  # the inputs of an `Expansion`

    @property
    def axes(self) -> list[Taps]:
        return simplified(
            (backward_taps if self.solve_for == INPUT else forward_taps)(self.window, self.batch)
        )


@dataclasses.dataclass(frozen=True)
class Work:
    """A matrix product for each group, between the positions of a grid, a depth and the outputs.

    Attributes:
        merged: how many groups count as one, and `run` how many pixels; see `widen`.
        pairs: whether the product takes bfloat16 in pairs: of inputs, or for the kernel's gradient, of
            positions from the two halves of the grid.
    """

    problem: Problem
    method: int = DIRECT
    merged: int = 1
    run: int = 1
    pairs: bool = False

    @property
    def groups(self) -> int:
        return 1 if self.method == DEPTHWISE else self.problem.groups // self.merged

    @property
    def inputs(self) -> int:
        """The channels that each group reads."""
        return self.merged * (
            self.problem.outputs if self.problem.solve_for == INPUT else self.problem.inputs
        )

    @property
    def outputs(self) -> int:
        """The channels that each group writes for a pixel."""
        count = self.problem.inputs if self.problem.solve_for == INPUT else self.problem.outputs
        return count * self.problem.groups // self.groups

    @property
    def floats(self) -> int:
        """That the inputs of a cell take in scratch memory."""
        return ceil_div(self.inputs, 2) if self.pairs and self.problem.solve_for != KERNEL else self.inputs

    @functools.cached_property
    def axes(self) -> list[Taps]:
        *axes, height, width = self.problem.axes
        if self.method == WINOGRAD:
            return [*axes, in_blocks(height), in_blocks(width)]
        return [*axes, height, widened(width, self.run) if self.run > 1 else width]

    @property
    def is_sparse(self) -> bool:
        """Whether the weights are filled up with minus zeros."""
        return self.run * self.merged > 1 or self.axes != self.problem.axes

    @property
    def taps(self) -> int:
        return math.prod(len(axis.offsets) for axis in self.axes)

    @property
    def square(self) -> Square:
        is_flat = len(self.axes[2].offsets) == 1
        return Square(True, 1, 3, SIDE) if is_flat else Square(False, SQUARE, 9, SIDE * SIDE)

    @property
    def has_many_points(self) -> bool:
        """Whether Winograd's points take so much of the cache that a task must have fewer channels."""
        return self.method == WINOGRAD and not self.square.is_flat

    @functools.cached_property
    def reaches(self) -> tuple[list[Reach], list[Reach]]:
        """The cells of the source and of the target that a position touches."""
        source = list(map(Reach.of, self.axes))
        target = [Reach(axis.target, axis.period, 0, 1) for axis in self.axes]
        for i, side in enumerate([self.square.height, SQUARE], 2) if self.method == WINOGRAD else ():
            source[i] = source[i]._replace(stride=side, count=source[i].count + side - 1)
            target[i] = target[i]._replace(stride=side, count=side)
        if self.run > 1 and self.problem.solve_for == KERNEL:
            target[3] = Reach(target[3].size // self.run, 1, 0, 1)
        elif self.run > 1:
            target[3] = Reach(target[3].size, self.run, 0, self.run)
        return source, target

    @property
    def halved_axis(self) -> int | None:
        """That along which the kernel's gradient pairs positions."""
        if self.pairs and self.problem.solve_for == KERNEL:
            return 3 if all(axis.is_pointwise for axis in self.axes) else 0
        return None

    @functools.cached_property
    def grid(self) -> Shape:
        sides = (ceil_div(reach.size, reach.stride) for reach in self.reaches[1])
        return tuple(ceil_div(side, 2) if i == self.halved_axis else side for i, side in enumerate(sides))

    @property
    def cells(self) -> int:
        """Of the source, per position."""
        return math.prod(min(reach.stride, reach.count) for reach in self.reaches[0])
