"""The activations, and their derivatives, on a vector."""

import math

from jaxcnn.kernels.simd.memory import inline
from jaxcnn.kernels.simd.vector import Vector, as_exponent, splat, where

ACTIVATIONS = (
    "identity",
    "relu",
    "relu6",
    "leaky_relu",
    "hard_swish",
    "sigmoid",
    "tanh",
    "silu",
    "gelu",
    "gelu_tanh",
)
IDENTITY, RELU, RELU6, LEAKY_RELU, HARD_SWISH, SIGMOID, TANH, SILU, GELU, GELU_TANH = range(len(ACTIVATIONS))
LINEAR = math.sqrt(8 / math.pi)  # GELU's tanh form is `x * sigmoid(LINEAR * x + CUBIC * x ** 3)`
CUBIC = 0.044715 * LINEAR
LOG2_E = 1 / math.log(2)
SHIFT = 1.5 * 2**23 + 127  # a sum with it is whole, and its last bits are a float32's biased exponent


@inline
def clamp(x: Vector, low: Vector, high: Vector) -> Vector:
    """NaN stays NaN."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


@inline
def lower_bound(activation: int) -> Vector:
    """The first three activations only clamp. NaN stands for none."""
    return splat(math.nan if activation == IDENTITY else 0.0)


@inline
def upper_bound(activation: int) -> Vector:
    return splat(6.0 if activation == RELU6 else math.nan)


@inline
def exp(x: Vector) -> Vector:
    """`2 ** n * 2 ** r`, the second by its best quintic on ±0.5, within 1e-7. NaN gives a finite number."""
    x = where(x > -87.0, x, -87.0)
    x = where(x < 87.0, x, 87.0)
    shifted = x * LOG2_E + SHIFT
    r = x * LOG2_E - (shifted - SHIFT)
    high = 0.0555073374 + r * (0.00967151265 + r * 0.00132647271)
    return (1.0 + r * (0.693146978 + r * (0.240222421 + r * high))) * as_exponent(shifted)


@inline
def to_the_16th(x: Vector) -> Vector:
    x = x * x * (x * x)
    return x * x * (x * x)


@inline
def distance(x: Vector) -> Vector:
    """From zero, up to where the normal distribution has nothing left."""
    return where(abs(x) < 12.0, abs(x), 12.0)


@inline
def normal_tail(a: Vector) -> Vector:
    """Beyond a `distance`. Abramowitz and Stegun's 26.2.19, within 1.5e-7."""
    square = a * a
    high = 0.0000380036 + a * 0.0000488906 + square * 0.0000053830
    middle = 0.0211410061 + a * 0.0032776263 + square * high
    return 0.5 / to_the_16th(1.0 + (a * 0.0498673470 + square * middle))


@inline
def normal_density(a: Vector) -> Vector:
    """At a `distance`, by the Taylor series of the exponential's 16th root."""
    u = a * a * (1 / 32)
    root = 1.0 + u * (1.0 + u * (1 / 2 + u * (1 / 6 + u * (1 / 24 + u * (1 / 120)))))
    return (2 * math.pi) ** -0.5 / to_the_16th(root)


@inline
def sigmoid(x: Vector) -> Vector:
    """NaN gives a finite number."""
    return where(x < -87.0, 0.0, 1.0 / (1.0 + exp(0.0 - x)))


@inline
def tanh(x: Vector) -> Vector:
    """Near zero, where the exponential's form would cancel, by its Taylor series."""
    s = x * x
    series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
    return where(s > 0.0625, 1.0 - 2.0 / (1.0 + exp(2.0 * x)), series)


@inline
def activate(x: Vector, activation: int, slope: Vector) -> Vector:
    if activation <= RELU6:
        return clamp(x, lower_bound(activation), upper_bound(activation))
    if activation == LEAKY_RELU:
        return where(x > 0.0, x, x * slope)
    if activation == HARD_SWISH:
        return x * clamp(x * (1 / 6) + 0.5, splat(0), splat(1))
    if activation == SILU:
        return x / (1.0 + exp(0.0 - x))
    if activation == GELU:
        return where(x < 0.0, 0.0, x) - distance(x) * normal_tail(distance(x))
    if activation == TANH:
        return tanh(x)
    if activation == SIGMOID:
        return where(x == x, sigmoid(x), x)
    return x * sigmoid(x * (LINEAR + CUBIC * x * x))


@inline
def pull_back(cotangent: Vector, x: Vector, activation: int, slope: Vector) -> Vector:
    """The cotangent of the activation's input `x`, from that of its output."""
    if activation == IDENTITY:
        return cotangent
    if activation <= RELU6:
        return where((x > 0.0) & ~(upper_bound(activation) <= x), cotangent, 0.0)
    if activation == LEAKY_RELU:
        return where(x > 0.0, cotangent, cotangent * slope)
    if activation == HARD_SWISH:
        return cotangent * where(x <= -3.0, 0.0, where(x < 3.0, x * (1 / 3) + 0.5, 1.0))
    if activation == SILU:
        gate = 1.0 / (1.0 + exp(0.0 - x))
        return cotangent * gate * (1.0 + x * (1.0 - gate))
    if activation == GELU:
        left = normal_tail(distance(x)) - distance(x) * normal_density(distance(x))
        return cotangent * where(x > 0.0, 1.0 - left, where(x == x, left, x))
    if activation == GELU_TANH:
        gate = sigmoid(x * (LINEAR + CUBIC * x * x))
        return cotangent * gate * (1.0 + x * (1.0 - gate) * (LINEAR + 3 * CUBIC * x * x))
    steepness = 2.0 if activation == TANH else 1.0  # tanh(x) is 2 * sigmoid(2 * x) - 1
    gate = sigmoid(0.0 - steepness * abs(x))
    return where(x == x, cotangent * (steepness * steepness) * gate * (1.0 - gate), x)
