"""Every kernel, as a function of JAX arrays."""

from jaxcnn.kernels.bridge import load
from jaxcnn.kernels.conv_plan import conv, conv_input_grad
from jaxcnn.kernels.epilogue import Epilogue
from jaxcnn.kernels.kernel_grad import conv_kernel_grad
from jaxcnn.kernels.normalise import MomentsGrad, activation_grad, moments, normalise_grad, pointwise
from jaxcnn.kernels.pool import max_pool, max_pool_grad
from jaxcnn.kernels.standardise import layer_norm, layer_norm_grad

__all__ = [
    "Epilogue",
    "MomentsGrad",
    "activation_grad",
    "conv",
    "conv_input_grad",
    "conv_kernel_grad",
    "layer_norm",
    "layer_norm_grad",
    "load",
    "max_pool",
    "max_pool_grad",
    "moments",
    "normalise_grad",
    "pointwise",
]
