"""Any JAX function, on the kernels: trace it, lift lax to our ops, fuse those, and evaluate."""

from jaxcnn.compiler.accelerating import accelerate, as_written, when_traced
from jaxcnn.compiler.endings import Outputs, with_logits
from jaxcnn.compiler.explaining import explain
from jaxcnn.compiler.precomputing import without_precomputing

__all__ = [
    "Outputs",
    "accelerate",
    "as_written",
    "explain",
    "when_traced",
    "with_logits",
    "without_precomputing",
]
