"""The functions of `jaxcnn.ops` from scratch: slow, but written to be read. Start with `windows.py`.

They take the same arguments, share no arithmetic with `ops`, and call no convolution or window routine, so
the tests use them as the truth. They work under jit and grad, and compute in their input's dtype.
"""

from jaxcnn.reference.convolution import conv, conv_transpose
from jaxcnn.reference.normalisation import batch_norm, group_norm, layer_norm, local_response_norm, moments
from jaxcnn.reference.pooling import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    global_avg_pool,
    global_max_pool,
    max_pool,
    spatial_pyramid_pool,
)
from jaxcnn.reference.recurrent import lstm
from jaxcnn.reference.resampling import blur_pool, upsample
from jaxcnn.reference.windows import output_size

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "batch_norm",
    "blur_pool",
    "conv",
    "conv_transpose",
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
