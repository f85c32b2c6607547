"""Looking inside a model: summaries, activations, attribution, shift consistency and plots."""

from jaxcnn.analysis.attribution import grad_cam, saliency
from jaxcnn.analysis.mistakes import plot_confusion, plot_mistakes
from jaxcnn.analysis.plots import (
    plot_augmented,
    plot_curves,
    plot_feature_maps,
    plot_grad_cam,
    plot_images,
    plot_kernels,
    plot_masks,
)
from jaxcnn.analysis.shifts import ShiftConsistency, shift_consistency
from jaxcnn.analysis.summaries import LayerSummary, Summary, summary
from jaxcnn.analysis.taps import activations, unpack

__all__ = [
    "LayerSummary",
    "ShiftConsistency",
    "Summary",
    "activations",
    "grad_cam",
    "plot_augmented",
    "plot_confusion",
    "plot_curves",
    "plot_feature_maps",
    "plot_grad_cam",
    "plot_images",
    "plot_kernels",
    "plot_masks",
    "plot_mistakes",
    "saliency",
    "shift_consistency",
    "summary",
    "unpack",
]
