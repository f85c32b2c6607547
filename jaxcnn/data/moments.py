"""The mean and deviation by which inputs and targets are standardised."""

from collections.abc import Iterable

import numpy as np


def rounded_moments(chunks: Iterable[np.ndarray], unit: float = 1) -> tuple[tuple[float, ...], ...]:
    """The mean and deviation of each channel, the last axis, in `unit`s. A constant's deviation is 1."""
    sizes, means, variances = [], [], []
    for chunk in chunks:
        values = np.ascontiguousarray(chunk.reshape(-1, chunk.shape[-1]).T, np.float64) / unit
        sizes.append(values.shape[1])
        means.append(values.mean(axis=1))
        variances.append(values.var(axis=1))
    mean = np.average(means, axis=0, weights=sizes)
    std = np.sqrt(np.average(variances + (means - mean) ** 2, axis=0, weights=sizes))
    std[std <= 1e-9 * np.abs(mean)] = 1
    # Rounded, so that a fingerprint does not hang on how a CPU orders a sum.
    return tuple(tuple(float(f"{value:.8g}") for value in values) for values in (mean, std))


def offsets(values: np.ndarray, steps: int = 1024) -> np.ndarray:
    """For each channel, a value to subtract if float32 has fewer than `steps` in its range, or else 0."""
    if np.can_cast(values.dtype, np.float32):
        return np.zeros(values.shape[-1])
    axes = tuple(range(values.ndim - 1))
    low, high = values.min(axes).astype(np.float64), values.max(axes).astype(np.float64)
    return np.where((low < high) & (np.abs(low) * steps > 2**24 * (high - low)), low, 0)
