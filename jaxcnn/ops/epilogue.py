"""What follows a convolution, in one pass: a map of each channel, a residual, an activation, a pool."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcnn import kernels
from jaxcnn.ops.activations import IDENTITY, Activation
from jaxcnn.ops.gradient import OpWithGradient
from jaxcnn.ops.moments import Differentiable
from jaxcnn.ops.operands import by_example, precise, spread
from jaxcnn.ops.pooling import MaxPool
from jaxcnn.ops.primitive import Arrays, Sparse
from jaxcnn.ops.sharding import over_devices
from jaxcnn.window import Window


class Affine:
    """A map `(x - centre) * gain + bias`. Subclasses are frozen dataclasses that say where these come from.

    Each has an entry for each channel, and perhaps a row for each example.

    Attributes:
        measures: whether the first three vectors are the `Moments` of `x`, so that it is a norm.
        takes_any_batch: whether it works on rows for some of the examples.
    """

    measures: ClassVar[bool] = False
    takes_any_batch: ClassVar[bool] = True

    @property
    def name(self) -> str:
        raise NotImplementedError

    def coefficients(self, *vectors: Array) -> Sequence[Any]:
        """The centre, the gain and the bias. None stands for one that changes nothing."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Given(Affine):
    """The vectors are those of the coefficients that are present."""

    centre: bool = False
    gain: bool = False
    bias: bool = False

    @property
    def name(self) -> str:
        if self.gain:
            return "stored norm" if self.centre or self.bias else "scale"
        return "bias" if self.centre or self.bias else ""

    def coefficients(self, *vectors: Array) -> Sequence[Any]:
        rest = iter(vectors)
        return [next(rest) if present else None for present in (self.centre, self.gain, self.bias)]


@dataclasses.dataclass(frozen=True)
class AfterBias(Affine):
    """The vectors are a bias that is added first, and then another map's."""

    affine: Affine

    @property
    def name(self) -> str:
        return f"bias, {self.affine.name}"

    def coefficients(self, *vectors: Array) -> Sequence[Any]:
        centre, gain, bias = self.affine.coefficients(*vectors[1:])
        return -vectors[0] if centre is None else centre - vectors[0], gain, bias


@dataclasses.dataclass(frozen=True)
class Epilogue(OpWithGradient):
    """(x, the affine map's vectors[, residual]) -> pool(activation(affine(x) + residual)).

    With a max `pool` there is no residual and the activation `commutes_with_max`, so the kernels pool first
    and apply the rest to the winners alone.
    """

    affine: Affine = dataclasses.field(default_factory=Given)
    per_example: bool = False
    residual: bool = False
    activation: Activation = IDENTITY
    pool: Window | None = None

    @property
    def stages(self) -> list[str]:
        affine = "gate" if self.per_example and self.affine.name == "scale" else self.affine.name
        activation = self.activation != IDENTITY and self.activation.name
        names = affine, self.residual and "residual", activation, self.pool and "max pool"
        return [name for name in names if name]

    @property
    def only_adds(self) -> bool:
        """Whether its gradient needs neither its input nor its result."""
        return set(self.stages) <= {"bias", "residual"}

    def define(self, *args: Array) -> Arrays:
        x, vectors, residual = self._split(args)
        if self.affine.measures:
            vectors = [*Differentiable()(x, *vectors[:3]), *vectors[3:]]
        centre, gain, bias = self._coefficients(x, vectors)
        fixed = lax.stop_gradient(centre)  # its gradient then follows from the bias's, and takes no sum
        fixed, gain, bias = (spread(v, x.ndim) for v in (fixed, gain, bias - (centre - fixed) * gain))
        y = (x.astype(gain.dtype) - fixed) * gain + bias
        y = self.activation(y if residual is None else y + residual.astype(y.dtype)).astype(x.dtype)
        if self.pool is None:
            return [y]
        y, taps = MaxPool(self.pool)(y)
        return y, jnp.zeros_like(y), taps

    def result_types(self, *types: Any) -> Sequence[Any]:
        return types[:1] if self.pool is None and not types[0].weak_type else super().result_types(*types)

    def for_kernels(self, *args: Array, channels: int | None = None) -> "kernels.Epilogue":
        """This op, for a kernel to apply. Where `x` only stands in for the input, give its `channels`."""
        x, vectors, residual = self._split(args)
        centre, gain, bias = self._coefficients(x, vectors, channels)
        return kernels.Epilogue(centre, gain, bias, residual, *vars(self.activation).values())

    def batched(self, *types: Any) -> Sequence[bool] | None:
        if self.per_example and not self.affine.takes_any_batch:
            return None
        x, vectors, _ = self._split(types)
        return [
            True,
            *(self.per_example and v.shape[:-1] == x.shape[:1] for v in vectors),
            *[True] * self.residual,
        ]

    def kernel(self, *args: Array) -> Arrays:
        if self.pool is not None:
            return kernels.max_pool(args[0], self.pool, self.for_kernels(*args))
        return [self._by_example(kernels.pointwise, args)(args[0])]

    def gradient_kernel(
        self, args: Arrays, notes: Arrays, cotangent: Array, moving: Sequence[bool]
    ) -> Sparse:
        inner, sums = self._by_example(kernels.activation_grad, args)(
            notes[0] if notes else args[0], cotangent
        )
        return self.gradient_before_activation(args, notes, inner, sums, spends_x=True)

    def gradient_before_activation(
        self, args: Arrays, notes: Arrays, inner: Array, sums: Array, spends_x: bool
    ) -> Sparse:
        """Every cotangent, from that before the activation and its sums, plain and times `x - centre`."""
        x, vectors, _ = self._split(args)
        (_, gain, _), pull_back = jax.vjp(lambda *vectors: self._coefficients(x, vectors), *vectors)
        total, weighted = (sums[..., row, :] * jnp.ones_like(gain) for row in (0, 1))  # typed as the gain is
        d_vectors, through_moments = list(pull_back([-gain * total, weighted, total])), None
        if self.affine.measures:
            mean, offset, _ = vectors[:3]
            share: Any = x.size // mean.size, *d_vectors[1:3]
            count, d_offset, d_variance = share if self.per_example else over_devices(share)
            slope, shift = 2 * d_variance / count, d_offset / count
            through_moments = kernels.MomentsGrad(x, mean, slope, shift - offset * slope)
            d_vectors[:3] = map(jnp.zeros_like, vectors[:3])
        if self.pool is not None:
            return [kernels.max_pool_grad(inner, notes[1], self.pool, gain, through_moments), *d_vectors]
        finish = by_example(functools.partial(kernels.normalise_grad, spends_x=spends_x), self.per_example)
        return [finish(inner, gain, through_moments), *d_vectors, *[inner] * self.residual]

    def _split(self, args: Arrays) -> tuple[Array, list[Array], Array | None]:
        return args[0], list(args[1 : len(args) - self.residual]), args[-1] if self.residual else None

    def _coefficients(self, x: Array, vectors: Arrays, channels: int | None = None) -> list[Array]:
        shape = *x.shape[: self.per_example], channels or x.shape[-1]
        ones = jnp.ones_like(x, jnp.promote_types(x.dtype, jnp.float32), shape)  # over the devices as x is
        pairs = zip(self.affine.coefficients(*map(precise, vectors)), (0, 1, 0), strict=True)
        return [ones * neutral if v is None else jnp.full(shape, v, ones.dtype) for v, neutral in pairs]

    def _by_example(self, kernel: Any, args: Arrays) -> Any:
        """A kernel whose last argument is an epilogue, as a function of the others."""
        whole = self.for_kernels(*args)

        def run(parts: Any, *arrays: Array) -> Any:
            mean, gain, bias, residual = parts
            return kernel(*arrays, whole._replace(mean=mean, gain=gain, bias=bias, residual=residual))

        return lambda *arrays: by_example(run, self.per_example)(whole[:4], *arrays)
