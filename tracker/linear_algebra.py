"""Linear algebra on small matrices. Numba kernels can call these functions, which are also faster than NumPy's."""

import numpy as np
from numba import njit


@njit(cache=True, error_model="numpy")
def invert_affine(a_from_b: np.ndarray) -> np.ndarray:
    """Return the inverse of the (4, 4) affine matrix `a_from_b`."""
    m = a_from_b
    b_from_a = np.zeros((4, 4))
    for row in range(3):
        for column in range(3):
            r1, r2, c1, c2 = (column + 1) % 3, (column + 2) % 3, (row + 1) % 3, (row + 2) % 3
            b_from_a[row, column] = m[r1, c1] * m[r2, c2] - m[r1, c2] * m[r2, c1]
    determinant = m[0, 0] * b_from_a[0, 0] + m[0, 1] * b_from_a[1, 0] + m[0, 2] * b_from_a[2, 0]
    for row in range(3):
        for column in range(3):
            b_from_a[row, column] /= determinant
            b_from_a[row, 3] -= b_from_a[row, column] * m[column, 3]
    b_from_a[3, 3] = 1
    return b_from_a


@njit(cache=True)
def compose_affines(a_from_b: np.ndarray, b_from_c: np.ndarray) -> np.ndarray:
    """Return `a_from_c`, the product of the two (4, 4) matrices."""
    a_from_c = np.zeros((4, 4))
    for row in range(4):
        for column in range(4):
            for inner in range(4):
                a_from_c[row, column] += a_from_b[row, inner] * b_from_c[inner, column]
    return a_from_c


@njit(cache=True, fastmath=True)
def transform_point(a_from_b: np.ndarray, x: float, y: float, z: float) -> tuple[float, float, float]:
    """Map the point (`x`, `y`, `z`) from frame b to frame a with the (4, 4) matrix `a_from_b`."""
    m = a_from_b
    return (
        m[0, 0] * x + m[0, 1] * y + m[0, 2] * z + m[0, 3],
        m[1, 0] * x + m[1, 1] * y + m[1, 2] * z + m[1, 3],
        m[2, 0] * x + m[2, 1] * y + m[2, 2] * z + m[2, 3],
    )


@njit(cache=True, fastmath=True)
def compute_column_length(a_from_b: np.ndarray, axis: int) -> float:
    """Return the length in frame a of the unit vector along `axis` of frame b, such as a voxel's side."""
    return np.sqrt(a_from_b[0, axis] ** 2 + a_from_b[1, axis] ** 2 + a_from_b[2, axis] ** 2)


@njit(cache=True, fastmath=True)
def find_bounding_box(voxel_from_ball: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    """Return the (3, 2) first and last voxel indices, within `shape`, around the unit ball under `voxel_from_ball`."""
    box = np.empty((3, 2), np.int64)
    for axis in range(3):
        row = voxel_from_ball[axis]
        half_extent = np.sqrt(row[0] ** 2 + row[1] ** 2 + row[2] ** 2)
        box[axis, 0] = min(max(np.floor(row[3] - half_extent), 0), shape[axis] - 1)
        box[axis, 1] = min(max(np.ceil(row[3] + half_extent), 0), shape[axis] - 1)
    return box


@njit(cache=True, fastmath=True, error_model="numpy")
def solve_positive_definite(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Solve `matrix @ x = vector` for a positive definite (n, n) `matrix`, by Cholesky decomposition."""
    size = len(vector)
    lower, solution = np.empty((size, size)), vector.copy()
    for row in range(size):  # the decomposition and the forward substitution
        for column in range(row + 1):
            remainder = matrix[row, column]
            for inner in range(column):
                remainder -= lower[row, inner] * lower[column, inner]
            if column < row:
                lower[row, column] = remainder / lower[column, column]
                solution[row] -= lower[row, column] * solution[column]
            else:  # rounding can make the pivot of a nearly singular matrix negative
                lower[row, row] = np.sqrt(max(remainder, 1e-9 * matrix[row, row], 1e-30))
        solution[row] /= lower[row, row]
    for row in range(size - 1, -1, -1):  # the back substitution
        for column in range(row + 1, size):
            solution[row] -= lower[column, row] * solution[column]
        solution[row] /= lower[row, row]
    return solution
