"""Keras on JAX, by its functional API."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
from keras import layers

from benchmarks.libraries import walk
from jaxcnn import nn


def _layer(layer):
    match layer:
        case nn.ConvTranspose():
            return layers.Conv2DTranspose(layer.features, layer.window, layer.stride, "same")
        case nn.Conv() if layer.groups > 1:
            return layers.DepthwiseConv2D(layer.window, layer.stride, "same", use_bias=layer.use_bias)
        case nn.Conv():
            return layers.Conv2D(layer.features, layer.window, layer.stride, "same", use_bias=layer.use_bias)
        case nn.Dense():
            return layers.Dense(layer.features)
        case nn.BatchNorm():
            return layers.BatchNormalization()
        case nn.GroupNorm():
            return layers.GroupNormalization(layer.groups)
        case nn.LayerNorm():
            return layers.LayerNormalization()
        case nn.Dropout():
            return layers.Dropout(layer.rate)
        case nn.MaxPool():
            return layers.MaxPooling2D(layer.window, layer.stride, "same")
        case nn.Upsample():
            return layers.UpSampling2D(layer.factor)
        case nn.GlobalAvgPool():
            return layers.GlobalAveragePooling2D()
        case nn.ReLU() | nn.ReLU6():
            return layers.ReLU(6 if isinstance(layer, nn.ReLU6) else None)
    return layers.Activation(type(layer).__name__.lower())


def translate(model, x):
    inputs = keras.Input(x.shape[1:])
    return functions_of(
        keras.Model(inputs, walk(model, inputs, lambda part, x: _layer(part)(x), layers.concatenate))
    )


def functions_of(network):
    def init(key):
        groups = network.trainable_variables, network.non_trainable_variables
        return tuple([variable.value.copy() for variable in group] for group in groups)

    return init, lambda params, state, x, key, train: network.stateless_call(params, state, x, training=train)
