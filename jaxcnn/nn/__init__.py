"""Layers, and the combinators that make models of them."""

from jaxcnn.nn.activations import (
    ELU,
    GELU,
    HardSigmoid,
    HardSwish,
    Identity,
    LeakyReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from jaxcnn.nn.blocks import EfficientChannelAttention, Inception, SeparableConv, SqueezeExcite
from jaxcnn.nn.combinators import Concat, FeatureMaps, Lambda, Residual, Sequential
from jaxcnn.nn.composite import Composite
from jaxcnn.nn.dropout import Dropout, StochasticDepth
from jaxcnn.nn.layer import Layer, map_layers
from jaxcnn.nn.linear import Conv, ConvTranspose, Dense, DepthwiseConv
from jaxcnn.nn.normalisation import (
    BatchNorm,
    GlobalResponseNorm,
    GroupNorm,
    LayerNorm,
    LayerScale,
    LocalResponseNorm,
)
from jaxcnn.nn.pooling import (
    AdaptiveAvgPool,
    AdaptiveMaxPool,
    AvgPool,
    BlurPool,
    Flatten,
    GlobalAvgPool,
    GlobalMaxPool,
    MaxPool,
    SpatialPyramidPool,
    Upsample,
)
from jaxcnn.nn.recurrent import LSTM

__all__ = [
    "ELU",
    "GELU",
    "LSTM",
    "AdaptiveAvgPool",
    "AdaptiveMaxPool",
    "AvgPool",
    "BatchNorm",
    "BlurPool",
    "Composite",
    "Concat",
    "Conv",
    "ConvTranspose",
    "Dense",
    "DepthwiseConv",
    "Dropout",
    "EfficientChannelAttention",
    "FeatureMaps",
    "Flatten",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GlobalResponseNorm",
    "GroupNorm",
    "HardSigmoid",
    "HardSwish",
    "Identity",
    "Inception",
    "Lambda",
    "Layer",
    "LayerNorm",
    "LayerScale",
    "LeakyReLU",
    "LocalResponseNorm",
    "MaxPool",
    "ReLU",
    "ReLU6",
    "Residual",
    "SeparableConv",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "SpatialPyramidPool",
    "SqueezeExcite",
    "StochasticDepth",
    "Tanh",
    "Upsample",
    "map_layers",
]
