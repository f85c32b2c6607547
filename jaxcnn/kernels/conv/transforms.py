"""Winograd's F(4×4, 3×3): 36 multiplications for a square of 16 outputs, where a direct sum takes 144.

A 6×6 patch and a 3×3 kernel are each transformed to 36 points. At each point the channels mix by a matrix
product, and the 36 results transform back to a 4×4 square. Lavin and Gray, "Fast Algorithms for
Convolutional Neural Networks", 2015. A volume is a sum of such planes. A signal takes F(4, 3): the same
along one row, with 6 multiplications in place of 12.
"""

import numpy as np

from jaxcnn.kernels.simd.microkernels import both_sides

SQUARE, SIDE = 4, 6

# With infinity, where the polynomials are evaluated. These round better than the usual 0, ±1, ±2.
_NODES = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_NODES, terms, increasing=True), np.eye(terms)[-1]])


# The nodes come in ± pairs, so taking sums and differences apart leaves sparser matrices.
_PAIRS = np.eye(SIDE)
_PAIRS[1:3, 1:3] = _PAIRS[3:5, 3:5] = [[1, 1], [1, -1]]
_interpolation = np.linalg.inv(_evaluation(SIDE)).T
_scale = np.array([*_interpolation[:-1, -2], 1])[:, None]  # moved to the kernel, which is transformed once
_PATCH, _KERNEL, _SQUARE = (
    np.linalg.solve(_PAIRS, matrix)
    for matrix in (_interpolation / _scale, _evaluation(3) * _scale, _evaluation(SQUARE))
)
patch_to_points = both_sides(_PAIRS, _PATCH)
kernel_to_points, points_to_kernel = both_sides(_PAIRS, _KERNEL), both_sides(_KERNEL.T, _PAIRS)
square_to_points, points_to_square = both_sides(_PAIRS, _SQUARE), both_sides(_SQUARE.T, _PAIRS)
