"""Every kernel, as a function of JAX arrays."""

from jaxcnn.kernels.conv.run import conv_forward, conv_input_grad, conv_kernel_grad, packing_ahead
from jaxcnn.kernels.norms.batch_norm import MomentsGrad, activation_grad, moments, normalise_grad, pointwise
from jaxcnn.kernels.norms.layer_norm import layer_norm, layer_norm_grad
from jaxcnn.kernels.pooling import max_pool, max_pool_grad
from jaxcnn.kernels.rows.epilogue import Epilogue
from jaxcnn.kernels.rows.rounding import narrowed
from jaxcnn.kernels.runtime.compiling import load

__all__ = [
    "Epilogue",
    "MomentsGrad",
    "activation_grad",
    "conv_forward",
    "conv_input_grad",
    "conv_kernel_grad",
    "layer_norm",
    "layer_norm_grad",
    "load",
    "max_pool",
    "max_pool_grad",
    "moments",
    "narrowed",
    "normalise_grad",
    "packing_ahead",
    "pointwise",
]
