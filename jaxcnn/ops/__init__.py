"""Array functions on channels-last arrays, `(batch, *spatial, channels)`, each defined once in lax."""

from jaxcnn.ops.convolution import conv, conv_transpose
from jaxcnn.ops.pointwise import batch_norm, moments
from jaxcnn.ops.pooling import avg_pool, max_pool
from jaxcnn.window import output_size

__all__ = ["avg_pool", "batch_norm", "conv", "conv_transpose", "max_pool", "moments", "output_size"]
