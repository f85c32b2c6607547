"""What the planner tells the tasks. Places in scratch memory are counted in floats."""

from typing import NamedTuple

from jaxcnn.kernels.conv.tiles import LastTile, View
from jaxcnn.kernels.rows.epilogue import Steps

METHODS = "direct", "depthwise", "Winograd", "col2im"
DIRECT, DEPTHWISE, WINOGRAD, COL2IM = range(len(METHODS))

# The sum is taken a slab at a time: a range of taps and of a cell's floats whose weights stay in the cache.
# A slab may start the sums of a phase, and may end them; those belong to pixels at a shift within the stride.
FIRST_TAP, TAPS, FIRST_INPUT, INPUTS, ADDS, ENDS, SHIFT = range(7)
SLAB = SHIFT + 3


class Weights(NamedTuple):
    """The kernel array as a matrix, with a row for each tap and input, and a column for each output."""

    taps: int = 0
    inputs: int = 0
    input_step: int = 0
    output_step: int = 0
    group_step: int = 0


class Points(NamedTuple):
    """Where Winograd's transforms lie."""

    start: int = 0
    point_step: int = 0
    row_step: int = 0


class Square(NamedTuple):
    """The sizes of Winograd's method."""

    is_flat: bool  # the window has one row, and so have a block, a patch and its outputs
    height: int  # of those outputs
    taps: int  # of a block
    points: int


class Expansion(NamedTuple):
    """A 1×1 convolution that is applied while gathering. With no inputs, there is none."""

    weights: Weights = Weights()
    pairs: bool = False
    line: int = 0  # where a line of the input is copied
    pitch: int = 0  # of its cells
    panels: int = 0
    panel_pitch: int = 0
    depths: int = 0
    rows: int = 0


class Plan(NamedTuple):
    """For a convolution and for either gradient."""

    source: View
    target: View
    sizes: LastTile
    tiles: int
    method: int
    mode: int  # of the product
    pairs: bool
    inputs: int  # per group
    outputs: int
    columns: int  # outputs per task
    blocks: int  # of columns, per group
    pitch: int  # of the cells in a tile's copy
    copy: int
    copy_size: int
    staging: int  # for values on their way into a copy or a panel
    sums: int
    panels: int
    panel_size: int
    patches: Points
    products: Points
    square: Square
    doubts: int  # for Winograd: of each patch; then two tables of the pixels to compute directly
    plain: int  # and the weights before its transform, or the cotangents
    before: Steps = Steps()
    expansion: Expansion = Expansion()


class ConvolutionPlan(NamedTuple):
    shared: Plan
    weights: Weights
    run: int  # pixels per position; see `widen`
    is_sparse: bool  # the weights are filled up with minus zeros
    is_packed: bool  # they were packed ahead
    is_in_place: bool  # the product reads the array itself, and the last tile's corners follow the others'
    slabs: int
    slab_step: int  # zero if there is no other tile to keep the packed weights for
    is_one_line: bool  # a tile's sums follow each other in the result
    after: Steps
    totals: int  # floats for each tile


class KernelGradPlan(NamedTuple):
    shared: Plan
    second_source: View  # the positions that are paired with those of the first
    second_target: View
    parts: int  # of the sum over tiles
    planes: int  # of the window that are separate tasks: for Winograd, each of a volume's
    taps: int  # per plane
    rows: int  # inputs per task
    row_blocks: int
