"""Fast NumPy kernels for the operations that passes apply to every block (rows, M)."""

import numpy as np

from suel.arrays import Floats


def sum_columns(x: Floats) -> Floats:
    """Return the sum (M,) of each column of `x` (rows, M)."""
    # BLAS is several times faster than `sum`, and `dot`, unlike `@`, releases the GIL.
    sums: Floats = np.dot(np.ones(len(x), x.dtype), x)
    return sums


def dot_columns(x: Floats, y: Floats) -> Floats:
    """Return the dot product (M,) of each column of `x` (rows, M) with the same column of `y`."""
    # `vecdot` uses BLAS, which needs contiguous columns.
    dots: Floats = np.vecdot(x.T, y.T) if x.flags.f_contiguous else np.einsum("ij,ij->j", x, y)
    return dots


def sum_third_and_fourth_powers(x: Floats, squares: Floats) -> Floats:
    """Return Σ x³ and Σ x⁴ for each column, as (2, M), given `x` (rows, M) and `squares` = x²."""
    return np.array([dot_columns(squares, x), dot_columns(squares, squares)])


def fill_nan_with_zero(x: Floats) -> Floats:
    """Return a float64 copy of `x` with 0 in place of NaN."""
    # Multiplying the bit patterns by a mask is branch-free. `where` mispredicts on scattered NaN.
    filled: Floats = (np.asarray(x, np.float64).view(np.int64) * (x == x)).view(np.float64)
    return filled


def to_row_major(x: Floats) -> Floats:
    """Return `x` in C-contiguous order, copying it only if it is not already."""
    # Transposing is twice as fast after a plain copy has brought the block into the CPU cache.
    return x if x.flags.c_contiguous else np.ascontiguousarray(x.copy("K"))
