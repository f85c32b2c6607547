"""How a convolution is cut into tasks: by an estimate from its shapes, never by timing, so results repeat."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxcnn.cores import CORES
from jaxcnn.kernels.boxes import Boxes, Reach
from jaxcnn.kernels.gemm import PANEL
from jaxcnn.kernels.host import CACHE, LANES, ceil_div, even_piece, round_up
from jaxcnn.kernels.winograd import POINTS, TRANSFORM
from jaxcnn.window import Shape

# Costs, counted in vector multiply-adds.
MOVE = 8  # a vector from beyond the L2 cache
TASK = 2000


class Work(NamedTuple):
    """A matrix product for each group: the positions of a grid, by a depth, by the outputs."""

    grid: Shape
    reaches: Sequence[Reach]  # into the input
    groups: int
    inputs: int
    outputs: int
    depth: int
    depthwise: bool
    use_winograd: bool
    expanded: int  # the inputs of an `Expansion`

    @property
    def cells(self) -> int:
        """Of the input, per position."""
        return math.prod(min(reach.stride, len(reach.offsets)) for reach in self.reaches)

    def tiling(self, sums_boxes: bool) -> tuple[Boxes, int]:
        """The boxes, and the columns of a block.

        Where totals are summed box by box, the boxes must not depend on the cores, or the bits would.
        """
        widest = min(128 if self.use_winograd else 256, max(8 * CACHE // self.depth, PANEL))
        limits = itertools.product((widest, 128, 64, 32), (PANEL, LANES))
        pieces = {even_piece(self.outputs, min(limit, widest), multiple) for limit, multiple in limits}
        whole = round_up(self.outputs, LANES)
        widths = sorted({min(piece, whole) for piece in pieces})
        if self.use_winograd:
            most = max(2 * CACHE // (POINTS * (self.inputs + widths[-1])), 50)
        else:
            most = CACHE // (self.cells * (widths[-1] if self.depthwise else self.inputs) + widths[-1])
            most = min(max(most, 200), 1024)
        most = min(most, math.prod(self.grid))
        cuts = [Boxes.of(self.grid, ceil_div(most, parts)) for parts in (1, 2, 4, 8, 16)]
        if sums_boxes:
            cuts = [min(itertools.product(cuts, widths), key=functools.partial(self._cost, 4))[0]]
        return min(itertools.product(cuts, widths), key=functools.partial(self._cost, CORES))

    def _cost(self, cores: int, choice: tuple[Boxes, int]) -> float:
        """The work of the busiest core."""
        boxes, columns = choice
        positions, vectors = math.prod(boxes.shape), columns // LANES
        idle = {0: 0.0, 1: 0.5}.get(columns % PANEL // LANES, 0.15)  # a narrow tile waits for its loads
        product = (positions + 8) * self.depth * (vectors + idle)  # the first tile waits for the weights
        read = math.prod(boxes.view(self.reaches, self.inputs).cells)
        inputs = (columns if self.depthwise else self.inputs) / LANES
        reading = MOVE * inputs
        if self.expanded:
            reading = MOVE * self.expanded / LANES + (self.expanded + 4) * (vectors + idle)
        task = TASK + product + reading * read + self.use_winograd * TRANSFORM * positions * inputs
        task += MOVE * positions * self.cells * (vectors + 12)  # short runs of a row are slow to write
        weights = MOVE * (self.depth + self.expanded) * vectors
        if boxes.total > 1 and self.depth * columns > 2 * CACHE:  # they do not stay in the cache
            task, weights = task + weights / 2, 2 * weights
        blocks = self.groups * ceil_div(self.outputs, columns)
        # Cores never finish together: one waits for part of a task.
        return (ceil_div(blocks * boxes.total, cores) + 0.25) * task + ceil_div(blocks, cores) * weights
