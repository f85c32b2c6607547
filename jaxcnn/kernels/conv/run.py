"""Convolution and its gradients as functions of JAX arrays: each chooses, plans, and launches its tasks."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.kernels.conv import blocks, choose, col2im, plan, regions, tasks
from jaxcnn.kernels.conv.expansion import SHORTEST_LINE
from jaxcnn.kernels.conv.pack import pack_ahead
from jaxcnn.kernels.conv.records import COL2IM, METHODS, WINOGRAD
from jaxcnn.kernels.conv.widen import block_diagonal, diagonal_blocks, join_shares, widen, with_plain_zeros
from jaxcnn.kernels.conv.work import INPUT, KERNEL, OUTPUT, Problem, Work
from jaxcnn.kernels.norms.batch_norm import activation_grad, moments, pointwise
from jaxcnn.kernels.rows.epilogue import Epilogue, Steps, unpack
from jaxcnn.kernels.rows.reduce import join_moments, sum_rows
from jaxcnn.kernels.runtime.launching import are_narrow, launch
from jaxcnn.window import Window

_ahead = contextvars.ContextVar("weights are packed ahead", default=False)


@contextlib.contextmanager
def packing_ahead(ahead: bool) -> Iterator[None]:
    """Trace the packing of weights as a call of its own, which the caller will run once for many inputs."""
    token = _ahead.set(ahead)
    try:
        yield
    finally:
        _ahead.reset(token)


def conv_forward(
    x: Array,
    weights: Array,
    window: Window,
    groups: int,
    *,
    transposed: bool = False,
    expansion: Array | None = None,
    before: Epilogue | None = None,
    after: Epilogue | None = None,
    measure: bool = False,
) -> list[Array]:
    """The convolution or its transpose, with an epilogue on either side; and if asked, the result's moments.

    Before all that, a depthwise one may have an `expansion`: the kernel of a 1×1 convolution.
    """
    if expansion is not None and x.shape[-2] < SHORTEST_LINE:
        (x,) = conv_forward(x, expansion, Window.over(window.input, 1, 1, 0, 1), 1, after=before)
        expansion = before = None
    if not transposed and (parts := regions.cut(window, weights.shape[-2])):
        y = regions.joined(
            parts, lambda r: conv_forward(x, weights[r.taps], r.window, groups, before=before)[0]
        )
        y = pointwise(y, after) if after else y
        return [y, *moments(y)] if measure else [y]
    (first, first_vectors, _), (last, vectors, residual) = unpack(before), unpack(after)
    problem = _problem(INPUT if transposed else OUTPUT, x, weights, window, groups, residual)
    work = choose.cheapest(problem._replace(expanded=0 if expansion is None else x.shape[-1]))
    operands = x, expansion, first_vectors, weights, vectors, residual
    y, totals, _ = _convolve(work, first, last._replace(measure=measure), *operands)
    return [y, *join_moments(totals)] if measure else [y]


def conv_input_grad(
    y: Array, weights: Array, window: Window, groups: int, before: tuple[Array, Epilogue] | None = None
) -> list[Array]:
    """The cotangent of a convolution's input, from that of its output.

    If that input was the epilogue of an array, `before`, the results are those of `activation_grad`.
    The last result is a zero, by which other work can be made to wait for this.
    """
    x, epilogue = before or (None, None)
    if parts := regions.cut(window, weights.shape[-1] // groups, of_input=True):
        plain = regions.joined(parts, lambda r: conv_input_grad(y, weights[r.taps], r.window, groups)[0])
        return _undone(plain, before, jnp.float32(0))
    work = choose.cheapest(_problem(INPUT, y, weights, window, groups, x), may_split=True)
    if work.method == COL2IM:
        narrow, reshaped = col2im.to_columns(window, weights)
        columns, zero = conv_input_grad(y, reshaped, narrow, 1)
        return _undone(col2im.add_columns(columns, window), before, zero)
    steps, vectors, _ = unpack(epilogue)
    after = steps._replace(undo=before is not None)
    inner, totals, zero = _convolve(work, Steps(), after, y, None, None, weights, vectors, x)
    return [inner, sum_rows(totals), zero] if before else [inner, zero]


def _undone(plain: Array, before: tuple[Array, Epilogue] | None, zero: Array) -> list[Array]:
    return [*activation_grad(before[0], plain, before[1]), zero] if before else [plain, zero]


def conv_kernel_grad(
    x: Array, y: Array, window: Window, groups: int, before: Epilogue | None = None
) -> Array:
    """The cotangent of a convolution's kernel, from its output's and from its input before any epilogue."""
    inputs, outputs, (steps, vectors, _) = x.shape[-1] // groups, y.shape[-1] // groups, unpack(before)
    if pieces := regions.cut(window, inputs):
        total = jnp.zeros((*window.size, inputs, y.shape[-1]), jnp.float32)
        for cells, taps, part in pieces:
            total = total.at[taps].add(conv_kernel_grad(x, y[:, *cells], part, groups, before))
        return total
    work = choose.cheapest(Problem(KERNEL, window, len(x), groups, inputs, outputs, are_narrow(x, y)))
    record, tables, count, scratch = plan.kernel_grad(work, steps)
    shape = record.parts, *(len(axis.offsets) for axis in work.axes[1:]), work.inputs, y.shape[-1] * work.run
    with jax.named_scope(METHODS[work.method]):
        (parts,) = launch(
            tasks.correlate, record, [*tables, x, y, vectors], [shape], tasks=count, scratch=scratch
        )
    gradient = sum_rows(parts)
    if work.run > 1:
        gradient = join_shares(gradient, work.problem.axes[3], work.run)
    if work.method == WINOGRAD:
        gradient = blocks.join_blocks(gradient, window.size)
    return diagonal_blocks(gradient, groups, work.merged).reshape(*window.size, inputs, -1)


def _problem(
    solve_for: int, x: Array, weights: Array, window: Window, groups: int, other: Array | None
) -> Problem:
    channels = weights.shape[-2], weights.shape[-1] // groups
    return Problem(solve_for, window, len(x), groups, *channels, are_narrow(x, other), _ahead.get())


def _convolve(
    work: Work,
    before: Steps,
    after: Steps,
    x: Array,
    expansion: Array | None,
    first_vectors: Array | None,
    weights: Array,
    vectors: Array | None,
    other: Array | None,
) -> Sequence[Array]:
    problem, (record, tables, count, scratch) = work.problem, plan.convolution(work, before, after)
    weights = weights.astype("float32")
    weights = block_diagonal(
        with_plain_zeros(weights) if work.is_sparse else weights, problem.groups, work.merged
    )
    if work.method == WINOGRAD:
        weights = blocks.split_weights(weights)
    if work.run > 1:
        weights = widen(problem.axes[3], work.run, weights, problem.solve_for == INPUT)
    packed, tiles, channels = None, record.shared.tiles, record.shared.target.channels
    if problem.is_packed:
        shape = count // tiles, record.slabs * record.slab_step
        (packed,) = launch(
            pack_ahead, record, [*tables[3:], weights], [shape], tasks=shape[0], scratch=scratch
        )
    plain = weights if packed is None or work.method == WINOGRAD else None
    operands = [*tables, x, expansion, first_vectors, plain, packed, vectors, other]
    space = problem.window.input if problem.solve_for == INPUT else problem.window.output
    shapes = [(problem.batch, *space, channels), (tiles, record.totals // channels, channels), ()]
    with jax.named_scope(METHODS[work.method]):
        return launch(tasks.convolve, record, operands, shapes, tasks=count, scratch=scratch)
