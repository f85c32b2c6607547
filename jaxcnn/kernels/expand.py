"""A 1×1 convolution on the way into a depthwise one, so that the wide array between them is never stored."""

from typing import NamedTuple

from jaxcnn.kernels.gemm import PANEL, SPARE_ROWS, Weights, multiply, pack
from jaxcnn.kernels.host import Scratch, ceil_div
from jaxcnn.kernels.memory import Floats, Ints, Words, address_of, at, routine

SHORTEST_LINE = 12  # pixels; the product takes a line at a time, and a shorter one would waste its tiles


class Expansion(NamedTuple):
    """The part of a plan that describes it. With no inputs, there is none."""

    weights: Weights = Weights(0, 0, 0, 0, 0)
    pitch: int = 0  # of a panel
    # Scratch memory.
    panels: int = 0
    depths: int = 0
    rows: int = 0

    @classmethod
    def of(cls, inputs: int, outputs: int, columns: int, line: int, scratch: Scratch) -> "Expansion":
        """For tasks of this many columns, whose boxes have lines of this many cells."""
        pitch = min(PANEL, columns)
        sizes = ceil_div(columns, PANEL) * inputs * pitch, inputs, line + SPARE_ROWS
        return cls(Weights(1, inputs, outputs, 1, 0), pitch, *map(scratch.take, sizes))


@routine
def pack_expansion(plan: Expansion, scratch: Floats, weights: Floats, columns: int) -> None:
    inputs, depths = plan.weights.inputs, at(address_of(scratch + plan.depths), Ints)
    pack(weights, plan.weights, inputs, columns, scratch + plan.panels, plan.pitch, inputs * plan.pitch)
    for i in range(inputs):
        depths[i] = i


@routine
def expand_rows(
    plan: Expansion,
    scratch: Floats,
    source: Floats,
    source_pitch: int,
    target: Floats,
    target_pitch: int,
    count: int,
    columns: int,
) -> None:
    """It may write `SPARE_ROWS` past the last."""
    rows, depths = at(address_of(scratch + plan.rows), Ints), at(address_of(scratch + plan.depths), Ints)
    for i in range(count + SPARE_ROWS):
        rows[i] = min(i, count - 1) * source_pitch
    inputs, lookahead = plan.weights.inputs, at(address_of(scratch), Words)
    multiply(
        source, rows, count, depths, inputs, scratch + plan.panels, inputs * plan.pitch, plan.pitch,
        target, target_pitch, columns, 0, 0, lookahead,
    )  # fmt: skip
