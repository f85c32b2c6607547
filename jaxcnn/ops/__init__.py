"""Array functions on channels-last arrays, `(batch, *spatial, channels)`, each defined once in lax."""

from jaxcnn.ops import filters
from jaxcnn.ops.adaptive import (
    adaptive_avg_pool,
    adaptive_max_pool,
    global_avg_pool,
    global_max_pool,
    spatial_pyramid_pool,
)
from jaxcnn.ops.convolution import conv, conv_transpose
from jaxcnn.ops.moments import moments
from jaxcnn.ops.normalisation import batch_norm, group_norm, layer_norm, local_response_norm
from jaxcnn.ops.pooling import avg_pool, max_pool
from jaxcnn.ops.recurrent import lstm
from jaxcnn.ops.resampling import blur_pool, upsample
from jaxcnn.window import output_size

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "batch_norm",
    "blur_pool",
    "conv",
    "conv_transpose",
    "filters",
    "global_avg_pool",
    "global_max_pool",
    "group_norm",
    "layer_norm",
    "local_response_norm",
    "lstm",
    "max_pool",
    "moments",
    "output_size",
    "spatial_pyramid_pool",
    "upsample",
]
