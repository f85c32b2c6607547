"""ONNX, from a model's traced program.

| file | job |
|---|---|
| `translating` | walks the program, works out its constants, and finds a rule for each other step |
| `values` | a graph of ONNX operators, in which a transpose waits until something needs it |
| `arithmetic`, `moving`, `layers` | the rules: for arithmetic, for moving cells, for windows and norms |
| `recurrent` | the LSTM |
| `writing` | that graph as a `ModelProto` |
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxcnn import compiler
from jaxcnn.data import trees
from jaxcnn.errors import JaxcnnError
from jaxcnn.models.exchange.onnx import translating, values


def serialised(function: Callable[[Any], Any], batch: Any, metadata: Mapping[str, str]) -> bytes:
    """The ONNX file of a function of pytrees like `batch`, whose first axis has a symbolic size."""
    try:
        from jaxcnn.models.exchange.onnx import writing
    except ImportError:
        raise JaxcnnError("writing ONNX needs the onnx package: pip install 'jaxcnn[onnx]'.") from None
    program, results = jax.make_jaxpr(compiler.as_written(function, inside_too=True), return_shape=True)(
        batch
    )
    inputs = {name: values.placeholder(type) for name, type in _named("input", batch).items()}
    outputs = translating.translated(program, [values.entering(x) for x in inputs.values()])
    named = dict(zip(_named("output", results), map(values.arranged, outputs), strict=True))
    return writing.model(inputs, named, metadata).SerializeToString()


def _named(prefix: str, tree: Any) -> dict[str, Any]:
    return {f"{prefix}_{path}" if path else prefix: leaf for path, leaf in trees.named_leaves(tree).items()}
