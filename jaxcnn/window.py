"""The geometry of a sliding window: strides, padding and output sizes."""

import dataclasses
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

from jaxcnn.errors import JaxcnnError, ShapeError, unknown

PerAxis = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Window:
    """A window placed over an input. Every field has one entry per spatial axis."""

    input: Shape
    size: Shape
    stride: Shape
    dilation: Shape
    padding: tuple[tuple[int, int], ...]

    @classmethod
    def over(
        cls, input: Sequence[int], size: PerAxis, stride: PerAxis, padding: Padding, dilation: PerAxis
    ) -> Self:
        """Check an operator's arguments and spell them out for an input with these spatial sizes."""
        rank = len(input)
        window = cls(
            tuple(input),
            per_axis("window", size, rank),
            per_axis("stride", stride, rank),
            per_axis("dilation", dilation, rank),
            ((0, 0),) * rank,
        )
        return dataclasses.replace(window, padding=window._pairs(padding))

    @property
    def span(self) -> Shape:
        """The distance that the dilated window covers."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    @property
    def padded(self) -> Shape:
        """The input's size with its padding."""
        return tuple(n + low + high for n, (low, high) in zip(self.input, self.padding, strict=True))

    @property
    def output(self) -> Shape:
        """How many places the window takes."""
        return tuple((n - k) // s + 1 for n, k, s in zip(self.padded, self.span, self.stride, strict=True))

    def checked(self) -> Self:
        """This window, provided that it fits its input."""
        if any(n < k for n, k in zip(self.padded, self.span, strict=True)):
            raise ShapeError(
                f"got spatial size {self.input}, or {self.padded} with padding, but the window needs at "
                f"least {self.span}. Use a larger input, a smaller window or more padding."
            )
        return self

    def with_overhang(self) -> Self:
        """Extend the high padding so that a last, partial window counts, if it starts before the padding."""
        padding = []
        for n, (low, high), k, s in zip(self.input, self.padding, self.span, self.stride, strict=True):
            last_start = -(-(n + low + high - k) // s) * s
            padding.append((low, last_start + k - n - low if 0 <= last_start < n + low else high))
        return dataclasses.replace(self, padding=tuple(padding))

    def _pairs(self, padding: Padding) -> tuple[tuple[int, int], ...]:
        if isinstance(padding, str):
            axes = zip(self.input, self.span, self.stride, strict=True)
            return tuple(_named_padding(padding, *axis) for axis in axes)
        rank = len(self.input)
        entries = padding if isinstance(padding, Sequence) else [padding] * rank
        if len(entries) != rank:
            raise ShapeError(
                f"padding={padding!r} needs an int or a (low, high) pair for each of {rank} spatial axes."
            )
        pairs = (per_axis("padding", entry, 2, least=0) for entry in entries)
        return tuple((low, high) for low, high in pairs)


def _named_padding(name: str, size: int, span: int, stride: int) -> tuple[int, int]:
    match name.lower():
        case "valid":
            return 0, 0
        case "full":
            return span - 1, span - 1
        case "causal":
            return span - 1, 0
        case "same":
            total = max((-(-size // stride) - 1) * stride + span - size, 0)
            return total // 2, total - total // 2
    raise unknown("padding", name, ["same", "valid", "full", "causal"])


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> Shape:
    """One whole number per axis, from one for all or one for each."""
    values = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if not all(isinstance(v, Integral) and int(v) >= least for v in values):
        raise JaxcnnError(f"{name}={value!r} must be made of whole numbers, {least} or more.")
    if len(values) != rank:
        raise ShapeError(f"{name}={value!r} has {len(values)} entries but needs {rank}, or a single int.")
    return tuple(int(v) for v in values)


def spatial_shape(shape: Shape) -> Shape:
    """The spatial part of a channels-last shape."""
    if not 3 <= len(shape) <= 5:
        raise ShapeError(
            f"got shape {shape} but needs (batch, *spatial, channels) with 1, 2 or 3 spatial axes. "
            "Add a missing batch axis with x[None], or a channel axis with x[..., None]."
        )
    return tuple(shape[1:-1])


def output_size(
    size: PerAxis,
    window: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> int | Shape:
    """The spatial size after a convolution or a pool: an int for an int, a tuple for a sequence.

    Along each axis it is `(size + low + high - dilation * (window - 1) - 1) // stride + 1`.

    >>> output_size(28, 5)
    24
    >>> output_size((224, 160), 7, stride=2, padding=3)
    (112, 80)
    """
    sizes = per_axis("size", size, len(size) if isinstance(size, Sequence) else 1, least=0)
    placed = Window.over(sizes, window, stride, padding, dilation)
    output = (placed.with_overhang() if ceil_mode else placed).checked().output
    return output if isinstance(size, Sequence) else output[0]
