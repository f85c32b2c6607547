"""Convolution and transposed convolution."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad
from jax.typing import ArrayLike

from jaxcnn import kernels
from jaxcnn.errors import JaxcnnError, ShapeError, unknown
from jaxcnn.ops.operands import check_channels, floating
from jaxcnn.ops.primitive import Arrays, Op, Sparse
from jaxcnn.window import Padding, PerAxis, Shape, Window, per_axis, spatial_shape

INPUT, KERNEL, OUTPUT = range(3)
PAD_MODES = ("zeros", "reflect", "edge", "wrap")


def conv(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    stride: PerAxis = 1,
    padding: Padding = "same",
    dilation: PerAxis = 1,
    groups: int = 1,
    pad_mode: str = "zeros",
    flip: bool = False,
) -> Array:
    """Slide `kernel` over `x`: `y[n, i, o] = sum(x[n, i * stride + k * dilation, c] * kernel[k, c, o])`.

    Args:
        x: `(batch, *spatial, in)`, with 1, 2 or 3 spatial axes.
        kernel: `(*window, in // groups, out)`.
        stride: the step between windows.
        padding: "same" (XLA's rule: `ceil(size / stride)` outputs, an odd cell going to the high side),
            "valid", "full", "causal", an int, an int per axis, or a `(low, high)` pair per axis.
        dilation: the step between the window's taps.
        groups: split the channels into this many independent convolutions; `groups=in` is depthwise.
        pad_mode: how `1 2 3` is padded by two: "zeros" `0 0 1 2 3 0 0`, "reflect" `3 2 1 2 3 2 1`,
            "edge" `1 1 1 2 3 3 3` or "wrap" `2 3 1 2 3 1 2`.
        flip: reverse the window, for true convolution. The default is cross-correlation.

    >>> x = jnp.array([1.0, 2.0, 4.0, 7.0]).reshape(1, 4, 1)
    >>> conv(x, jnp.array([-1.0, 1.0]).reshape(2, 1, 1), padding="valid").ravel().tolist()
    [1.0, 2.0, 3.0]
    """
    x, kernel = floating(x, kernel)
    op = Convolution.over(x.shape, kernel.shape, stride, padding, dilation, groups)
    op, x = with_padding(op, x, pad_mode)
    return op(x, flipped(kernel) if flip else kernel)[0]


def flipped(kernel: Array) -> Array:
    """The kernel with its window reversed."""
    return jnp.flip(kernel, range(kernel.ndim - 2))


def regrouped(kernel: Array, groups: int) -> Array:
    """A kernel `(*window, groups * a, b)` as `(*window, a, groups * b)`, with each group's weights kept."""
    *window, rows, columns = kernel.shape
    split = kernel.reshape(*window, groups, rows // groups, columns)
    return split.swapaxes(-2, -3).reshape(*window, rows // groups, groups * columns)


def with_padding(op: Convolution, x: Array, mode: Any) -> tuple[Convolution, Array]:
    """An op and its input that give what `op` would if it padded in one of `PAD_MODES`."""
    if mode not in PAD_MODES:
        raise unknown("pad_mode", mode, PAD_MODES)
    if mode == "zeros":
        return op, x
    window = op.window
    # jnp.pad slices every axis, which a batch on an explicit mesh axis does not allow.
    for axis, (n, (low, high)) in enumerate(zip(window.input, window.padding, strict=True), 1):
        sources = np.pad(np.arange(n), (low, high), mode)
        before, after = (jnp.take(x, part, axis, mode="clip") for part in (sources[:low], sources[low + n :]))
        x = jnp.concatenate([before, x, after], axis)
    valid = Window.over(window.padded, window.size, window.stride, "valid", window.dilation)
    return Convolution(valid, op.groups), x


def conv_transpose(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    stride: PerAxis = 1,
    padding: Padding = "same",
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """The exact adjoint of `conv` with the same kernel and arguments: each input stamps the kernel out.

    So `kernel` is `(*window, out // groups, in)`. With "same" padding each side is multiplied by the stride.
    Otherwise it becomes `(size - 1) * stride + dilation * (window - 1) + 1 - low - high + output_padding`:
    a strided convolution maps several sizes to one, and `output_padding` picks among them.

    >>> conv_transpose(jnp.ones((1, 2, 1)), jnp.ones((3, 1, 1)), stride=2, padding="valid").ravel().tolist()
    [1.0, 1.0, 2.0, 1.0, 1.0]
    """
    x, kernel = floating(x, kernel)
    _check_shapes(x.shape, kernel.shape, groups)
    check_channels(x.shape, kernel.shape[-1])
    sizes = x.shape[1:-1]
    strides = per_axis("stride", stride, len(sizes))
    extras = per_axis("output_padding", output_padding, len(sizes), least=0)
    enlarged = [n * s for n, s in zip(sizes, strides, strict=True)]
    window = Window.over(enlarged, kernel.shape[:-2], strides, padding, dilation)
    if any(extra >= max(s, d) for extra, s, d in zip(extras, strides, window.dilation, strict=True)):
        raise JaxcnnError(f"output_padding={output_padding} must be less than the stride or the dilation.")
    if isinstance(padding, str) and padding.lower() == "same":
        if any(extras):
            raise JaxcnnError('padding="same" fixes the output size. Drop output_padding, or pad by an int.')
    else:
        pairs = tuple((low, high - extra) for (low, high), extra in zip(window.padding, extras, strict=True))
        axes = zip(sizes, strides, window.span, pairs, strict=True)
        output = tuple((n - 1) * s + span - sum(pair) for n, s, span, pair in axes)
        if min(output) < 1:
            raise ShapeError(f"padding={padding!r} leaves an output of size {output}. Use less padding.")
        window = dataclasses.replace(window, input=output, padding=pairs)
    return Convolution(window, groups, solve_for=INPUT)(x, kernel)[0]


def _check_shapes(x: Shape, kernel: Shape, groups: int) -> None:
    spatial_shape(x)
    if len(kernel) != len(x):
        raise ShapeError(
            f"got shape {x}, but a kernel of shape {kernel} needs {len(kernel)} axes: "
            "(batch, *spatial, channels). Add a missing batch axis with x[None], "
            "or a channel axis with x[..., None]."
        )
    if kernel[-1] % per_axis("groups", groups, 1)[0]:
        raise ShapeError(f"groups={groups} must divide the last axis of the kernel, {kernel}.")


@dataclasses.dataclass(frozen=True)
class Convolution(Op):
    """A convolution or one of its two gradients.

    `sum(conv(x, kernel) * y)` is linear in each of its three arrays. This op is its derivative by one of
    them, given the other two, so the three cases are each other's transposes. The operands are
    `(x, kernel)` for OUTPUT, `(y, kernel)` for INPUT and `(x, y)` for KERNEL.
    """

    window: Window
    groups: int
    solve_for: int = OUTPUT
    precision: Any = None  # lax's; the kernels always have float32's
    is_product: bool = False  # it was written as a matrix product, and an accelerator runs it as one
    kernel_dtype: Any = None  # of a result for KERNEL. A kernel may be float32 beside arrays of bfloat16

    @classmethod
    def over(
        cls, x: Shape, kernel: Shape, stride: PerAxis, padding: Padding, dilation: PerAxis, groups: int
    ) -> Self:
        """Check the arguments of `conv`, for arrays of these shapes."""
        _check_shapes(x, kernel, groups)
        check_channels(x, kernel[-2] * groups)
        return cls(Window.over(x[1:-1], kernel[:-2], stride, padding, dilation).checked(), groups)

    @property
    def roles(self) -> tuple[int, int]:
        return {OUTPUT: (INPUT, KERNEL), INPUT: (OUTPUT, KERNEL), KERNEL: (INPUT, OUTPUT)}[self.solve_for]

    @property
    def stages(self) -> list[str]:
        name = "dense product" if self.is_product else f"{'×'.join(map(str, self.window.size))} convolution"
        return [
            {OUTPUT: name, INPUT: f"transposed {name}", KERNEL: f"kernel gradient of {name}"}[self.solve_for]
        ]

    @property
    def is_pointwise(self) -> bool:
        """Whether it mixes the channels of each cell, and does no more."""
        plain = Window.over(self.window.input, 1, 1, 0, 1)
        return (self.window, self.groups, self.solve_for) == (plain, 1, OUTPUT)

    def define(self, *args: Array) -> Arrays:
        return self._typed(args[0], args[1], canonical=False)

    def define_for_cpu(self, *args: Array) -> Arrays:
        return self._typed(args[0], args[1], canonical=True)

    def kernel(self, *args: Array) -> Arrays:
        operands = args[0], args[1], self.window, self.groups
        if self.solve_for == KERNEL:
            return [kernels.conv_kernel_grad(*operands)]
        return (kernels.conv_forward if self.solve_for == OUTPUT else kernels.conv_input_grad)(*operands)[:1]

    def batched(self, *types: Any) -> Sequence[bool]:
        return True, self.solve_for == KERNEL

    def jvp(self, args: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        pairs = [(tangents[0], args[1]), (args[0], tangents[1])]
        terms = [self(a, b)[0] for a, b in pairs if a is not None and b is not None]
        return self(*args), [sum(terms[1:], terms[0])]

    def transpose(self, cotangents: Sparse, args: Sequence[Any]) -> Sparse:
        arrays = {**dict(zip(self.roles, args, strict=True)), self.solve_for: cotangents[0]}

        def solve(role: int) -> Array:
            dtype = arrays[role].aval.dtype if role == KERNEL else None
            op = dataclasses.replace(self, solve_for=role, kernel_dtype=dtype)
            return op(*(arrays[other] for other in op.roles))[0]

        return [solve(role) if ad.is_undefined_primal(arrays[role]) else None for role in self.roles]

    def vmap(self, args: Arrays, mapped: tuple[bool, ...]) -> Arrays:
        if mapped[1] or self.solve_for == KERNEL:
            return super().vmap(args, mapped)
        members, batch, *rest = args[0].shape  # with one kernel for all, members are only a larger batch
        (result,) = self(args[0].reshape(members * batch, *rest), args[1])
        return [result.reshape(members, batch, *result.shape[1:])]

    def _typed(self, a: Array, b: Array, canonical: bool) -> Arrays:
        return [self._convolve(a, b.astype(a.dtype), canonical).astype(self.kernel_dtype or a.dtype)]

    def _convolve(self, a: Array, b: Array, canonical: bool) -> Array:
        """All three cases as one `lax.conv_general_dilated` each."""
        window, groups = self.window, self.groups
        if self.is_product:
            formulas = {OUTPUT: "...i,io->...o", INPUT: "...o,io->...i", KERNEL: "...i,...o->io"}
            cell = range(len(window.size))
            b = b if self.solve_for == KERNEL else b.squeeze(cell)
            result = jnp.einsum(formulas[self.solve_for], a, b, precision=self.precision)
            return lax.expand_dims(result, cell) if self.solve_for == KERNEL else result
        space, last = tuple(range(1, a.ndim - 1)), a.ndim - 1
        # A layout lists the axes that serve as batch (or output feature), as feature, and as space.
        image, weights = (0, last, *space), (last, last - 1, *range(last - 1))
        layouts = image, weights, image
        lows = [low for low, _ in window.padding]
        reach = [(m - 1) * s + 1 for m, s in zip(window.output, window.stride, strict=True)]
        axes = list(zip(window.input, window.span, lows, reach, strict=True))
        settings: dict[str, Any]
        if self.solve_for == OUTPUT:
            settings = {"window_strides": window.stride, "padding": window.padding}
            settings |= {"rhs_dilation": window.dilation, "feature_group_count": groups}
        elif self.solve_for == INPUT:
            # XLA finds cuDNN's backward kernel only if the operand is the reverse itself, with the
            # features swapped by the layout.
            b = b if groups == 1 else regrouped(b.swapaxes(-1, -2), groups).swapaxes(-1, -2)
            if canonical:
                b = flipped(b).swapaxes(-1, -2)
            else:
                b, layouts = flipped(b), (image, (last - 1, last, *range(last - 1)), image)
            padding = [(span - 1 - low, n + low - reach) for n, span, low, reach in axes]
            settings = {"window_strides": (1,) * len(space), "padding": padding}
            settings |= {"lhs_dilation": window.stride, "rhs_dilation": window.dilation}
            settings |= {"feature_group_count": groups}
        else:
            layouts = (last, 0, *space), (last, 0, *space), (last - 1, last, *range(last - 1))
            padding = [(low, reach + span - 1 - n - low) for n, span, low, reach in axes]
            settings = {"window_strides": window.dilation, "padding": padding}
            settings |= {"rhs_dilation": window.stride, "batch_group_count": groups}
        settings["precision"] = self.precision
        if not canonical or self.solve_for != KERNEL or math.prod(a.shape) == 0:
            return lax.conv_general_dilated(
                a, b, dimension_numbers=lax.ConvDimensionNumbers(*layouts), **settings
            )
        # Inside a loop, XLA's CPU compiler has a fast convolution only for channels-last layouts. The
        # barriers keep it from folding these transposes back into the convolution.
        a, b = lax.optimization_barrier((a.swapaxes(0, -1), jnp.moveaxis(b, 0, -2)))
        result = lax.conv_general_dilated(
            a, b, dimension_numbers=lax.ConvDimensionNumbers(image, weights, image), **settings
        )
        return jnp.moveaxis(lax.optimization_barrier(result), 0, -2)
