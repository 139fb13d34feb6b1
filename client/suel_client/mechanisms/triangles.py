"""Pack symmetric matrices as their upper triangles, so that each cell is released once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def pack_upper_triangle(matrix: NDArray[Any]) -> NDArray[Any]:
    """Return the upper triangle of a square `matrix`, diagonal included, in row-major order."""
    return matrix[np.triu_indices(len(matrix))]


def unpack_upper_triangle(triangle: NDArray[Any], size: int) -> NDArray[Any]:
    """Return the symmetric (size, size) matrix whose packed upper triangle is `triangle`."""
    matrix = np.empty((size, size), triangle.dtype)
    indices = np.triu_indices(size)
    matrix[indices] = triangle
    matrix.T[indices] = triangle
    return matrix
