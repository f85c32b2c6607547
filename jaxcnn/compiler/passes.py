"""The steps from a traced program to one that runs on the kernels."""

import functools

from jaxcnn.compiler import activations, fusion, layer_norm, layouts, lifting
from jaxcnn.compiler.graph import Graph
from jaxcnn.compiler.norms import Norms


def optimise(graph: Graph) -> None:
    """Rewrite a graph in place."""
    if not graph.is_static:
        return
    graph.rewrite([functools.partial(activations.rectifier, seen={})])
    graph.rewrite(
        [
            lifting.ours,
            lifting.convolution,
            lifting.product,
            functools.partial(lifting.pool, pooled={}),
            lifting.upsampling,
            layouts.cancel_views,
            layouts.elementwise,
            layouts.reduction,
            layouts.along_axes,
        ]
    )
    if any(layer_norm.sums_channels(value) for node in graph.nodes for value in node.outputs):
        graph.rewrite([layer_norm.layer_norm], backwards=True)
    graph.rewrite([activations.activation], backwards=True)
    Norms(graph).lift()
    for rules in fusion.RULES:
        graph.rewrite(rules)
