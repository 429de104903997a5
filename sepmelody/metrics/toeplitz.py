"""Block Toeplitz systems, solved by the generalized Schur algorithm.

It computes the Cholesky factor of a matrix of size n with blocks of size m in O(m n^2) instead of
O(n^3). With the hyperbolic rotations in mixed form, it is as stable as the Cholesky algorithm.
"""

import math

import numpy as np
from scipy.linalg.lapack import dpptrs

from sepmelody.runtime.jit import jit_compile
from sepmelody.types import Array


def factorize_toeplitz(first_rows: Array) -> Array | None:
    """Return R with R'R = T, or None if T is not numerically positive definite.

    ``first_rows`` (m, n) is the first block row of the symmetric T. R is upper triangular, and
    packed in row-major order.
    """
    block_size, size = first_rows.shape
    try:
        lower = np.linalg.cholesky(first_rows[:, :block_size])
    except np.linalg.LinAlgError:
        return None
    # T - Z T Z' = A'A - B'B, where Z shifts by one block and B is A without its first block.
    positive = np.array(first_rows, float, order="C")
    for row in range(block_size):
        positive[row] = (positive[row] - lower[row, :row] @ positive[:row]) / lower[row, row]
    packed = np.empty(size * (size + 1) // 2)
    return packed if _run_schur(positive, positive.copy(), packed) else None


@jit_compile
def _run_schur(positive: Array, negative: Array, packed: Array) -> bool:
    """Rotate the columns of B to zero in turn. Each step leaves one row of R in A."""
    block_size, size = positive.shape
    offset = 0
    for column in range(size):
        row_index, length = column % block_size, size - column
        row = positive[row_index, row_index : row_index + length]  # truncation shifts A
        pivot = negative[0, column:]
        if column >= block_size:
            for other_index in range(1, block_size):
                other = negative[other_index, column:]
                norm = math.hypot(pivot[0], other[0])
                if norm > 0:
                    cos, sin = pivot[0] / norm, other[0] / norm
                    for i in range(length):
                        x, y = pivot[i], other[i]
                        pivot[i], other[i] = cos * x + sin * y, cos * y - sin * x
            if not abs(pivot[0]) < row[0]:
                return False
            ratio = pivot[0] / row[0]
            scale = math.sqrt((1 - ratio) * (1 + ratio))
            for i in range(length):
                row[i] = (row[i] - ratio * pivot[i]) / scale
                pivot[i] = scale * pivot[i] - ratio * row[i]
        packed_row = packed[offset : offset + length]
        for i in range(length):
            packed_row[i] = row[i]
        offset += length
    return True


def solve_toeplitz(factor: Array, targets: Array) -> Array:
    """Return x with T x = b for each row b of ``targets``, given the packed ``factor`` of T."""
    # R in row-major order is the lower factor in LAPACK's column-major order.
    return dpptrs(targets.shape[1], factor, targets.T, lower=1)[0].T
