"""Ready-made models, pretrained weights, and saving, loading and using a trained model."""

from jaxcnn.models.exchange.importing import open_model, pretrained
from jaxcnn.models.predictions import (
    Prediction,
    top_classes,
    write_embeddings,
    write_masks,
    write_predictions,
)
from jaxcnn.models.registry import create, names
from jaxcnn.models.spec import layer_from_spec, layer_to_spec
from jaxcnn.models.trained import Trained, load

__all__ = [
    "Prediction",
    "Trained",
    "create",
    "layer_from_spec",
    "layer_to_spec",
    "load",
    "names",
    "open_model",
    "pretrained",
    "top_classes",
    "write_embeddings",
    "write_masks",
    "write_predictions",
]
