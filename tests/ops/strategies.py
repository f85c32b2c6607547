"""Random arguments for the operators."""

from hypothesis import strategies as st

NAMED_PADDINGS = ("same", "valid", "full", "causal")
batches = st.sampled_from([2, 1, 3])
channel_counts = st.sampled_from([3, 1, 2, 5, 8, 17, 33])


def per_axis(rank, low, high):
    return st.tuples(*[st.integers(low, high)] * rank)


def paddings(rank):
    pairs = st.tuples(*[per_axis(2, 0, 3)] * rank)
    return st.sampled_from(NAMED_PADDINGS) | pairs | per_axis(rank, 0, 2) | st.integers(0, 2)


@st.composite
def geometries(draw, rank):
    """(spatial sizes, window, settings), where the window fits whatever the padding."""
    window, dilation = draw(per_axis(rank, 1, 6 - rank)), draw(per_axis(rank, 1, 2))
    spare = draw(per_axis(rank, 1, 12 // rank))
    sizes = tuple((k - 1) * d + n for k, d, n in zip(window, dilation, spare, strict=True))
    stride, padding = draw(per_axis(rank, 1, 3)), draw(paddings(rank))
    return sizes, window, {"stride": stride, "padding": padding, "dilation": dilation}


@st.composite
def convolutions(draw, rank):
    """(the input's shape, the kernel's shape, settings)."""
    sizes, window, settings = draw(geometries(rank))
    groups = draw(st.sampled_from([1, 1, 2, 3, 19]))
    counts = channel_counts if groups < 19 else st.integers(1, 2)
    inputs, outputs = draw(counts), draw(counts)
    shape = draw(batches), *sizes, groups * inputs
    return shape, (*window, inputs, groups * outputs), settings | {"groups": groups}


def images(rank):
    return st.tuples(batches, *[st.integers(1, 18 // rank)] * rank, channel_counts)
