"""A U-Net's decoder for any backbone, made to cost a fraction of what the backbone does."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn import nn, ops
from jaxcnn.checks import check_count
from jaxcnn.errors import JaxcnnError, ShapeError
from jaxcnn.models.families.blocks import conv_norm
from jaxcnn.nn.composite import Run
from jaxcnn.nn.layer import Example, Tree

WIDTH = 16  # channels for each unit of stride
_WIDEST = 16  # the stride past which they grow no more
_PROBED_SIDE = 256  # a multiple of every stride
_FIXED_SIZE = nn.AdaptiveAvgPool, nn.AdaptiveMaxPool


@dataclasses.dataclass(frozen=True)
class Decoder(nn.Composite):
    """From a backbone's `{stride: map}` to one map at the last of `strides`, which go from coarse to fine.

    Each level enlarges what it has and adds the backbone's map, as in LinkNet and FPN: with a 1×1 convolution
    on both, that equals U-Net's concatenation followed by one, at less cost. A 3×3 convolution follows.
    """

    strides: tuple[int, ...]
    narrow: tuple[nn.Layer, ...]
    skip: tuple[nn.Layer, ...]
    mix: tuple[nn.Layer, ...]

    def connect(self, maps: Mapping[int, Array], run: Run) -> Array:
        x = maps[self.strides[0]]
        for level, (coarse, fine) in enumerate(itertools.pairwise(self.strides)):
            x = _fitted(ops.upsample(run(f"narrow{level}", x), coarse // fine), maps[fine].shape[1:-1])
            x = run(f"mix{level}", run(f"skip{level}", maps[fine]) + x)
        return x


@dataclasses.dataclass(frozen=True)
class EncoderDecoder(nn.Composite):
    """Outputs for every pixel of an input of any size. The head makes up the decoder's last stride."""

    backbone: nn.FeatureMaps
    decoder: Decoder
    head: nn.ConvTranspose

    def connect(self, x: Array, run: Run) -> Array:
        sides, stride = x.shape[1:-1], self.decoder.strides[0]
        maps = run("backbone", _fitted(x, [side + -side % stride for side in sides]))
        if stride not in maps:  # unpadded windows have left too little to tell the strides by
            raise ShapeError(f"got shape {x.shape}, which is too small for this backbone. Use larger inputs.")
        return _fitted(run("head", run("decoder", maps)), sides)


def around(
    model: nn.Layer, weights: tuple[Tree, Tree], x: Example, outputs: int, width: int = WIDTH
) -> EncoderDecoder:
    """A U-Net whose backbone is the convolutional part of a model that takes batches like `x`."""
    check_count("width", width)
    if not isinstance(model, nn.Sequential) or not hasattr(x, "shape"):
        raise JaxcnnError(
            "a backbone is a Sequential with one input. To change a U-Net's classes, use with_head."
        )
    x = jax.ShapeDtypeStruct((1, *[_PROBED_SIDE] * (x.ndim - 2), x.shape[-1]), x.dtype)
    backbone = nn.FeatureMaps(model[: _convolutional_layers(model, weights, x)])
    strides = sorted(jax.eval_shape(backbone.apply, *weights, x)[0], reverse=True)
    if len(strides) < 2:
        raise JaxcnnError(
            "a decoder needs a backbone with feature maps at two sizes or more, such as a ResNet. "
            "If this model has outputs for every pixel already, use with_head."
        )
    if strides[0] > 8:  # a deep backbone's map at full size costs much and adds little
        strides = [stride for stride in strides if stride > 1]
    widths = [width * min(stride, _WIDEST) for stride in strides[1:]]
    projections = tuple(nn.Sequential(**conv_norm(channels, 1)) for channels in widths)
    mixes = tuple(nn.Sequential(relu=nn.ReLU(), **conv_norm(channels, 3, nn.ReLU())) for channels in widths)
    head = nn.ConvTranspose(outputs, strides[-1], stride=strides[-1], kernel_init="lecun_uniform")
    return EncoderDecoder(backbone, Decoder(tuple(strides), projections, projections, mixes), head)


def _convolutional_layers(model: nn.Sequential, weights: tuple[Tree, Tree], x: jax.ShapeDtypeStruct) -> int:
    """How many of the model's first layers give a map that grows with the input."""
    for count, (name, layer) in enumerate(model.children.items()):
        y, _ = jax.eval_shape(model[count : count + 1].apply, *weights, x)
        # VGG's hidden layers are convolutions in form only.
        if y.ndim != x.ndim or name in ("hidden", "head") or isinstance(layer, _FIXED_SIZE):
            return count
        x = y
    return len(model.children)


def _fitted(x: Array, sides: Sequence[int]) -> Array:
    """A batch cut to these sides, or extended to them with its last cells."""
    x = x[:, *map(slice, sides)]
    missing = [(0, side - own) for side, own in zip(sides, x.shape[1:-1], strict=True)]
    return jnp.pad(x, [(0, 0), *missing, (0, 0)], "edge") if any(map(any, missing)) else x
