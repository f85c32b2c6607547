"""Layers, and the combinators that make models of them."""

from jaxcnn.nn.activations import (
    ELU,
    GELU,
    HardSigmoid,
    HardSwish,
    LeakyReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from jaxcnn.nn.combinators import Concat, Lambda, Residual, Sequential
from jaxcnn.nn.dropout import Dropout
from jaxcnn.nn.layer import Layer, map_layers
from jaxcnn.nn.linear import Conv, Dense
from jaxcnn.nn.normalisation import BatchNorm
from jaxcnn.nn.pooling import AvgPool, Flatten, GlobalAvgPool, MaxPool

__all__ = [
    "ELU",
    "GELU",
    "AvgPool",
    "BatchNorm",
    "Concat",
    "Conv",
    "Dense",
    "Dropout",
    "Flatten",
    "GlobalAvgPool",
    "HardSigmoid",
    "HardSwish",
    "Lambda",
    "Layer",
    "LeakyReLU",
    "MaxPool",
    "ReLU",
    "ReLU6",
    "Residual",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "map_layers",
]
