"""Extraction of the strongest local maxima of each heatmap, with sub-voxel positions."""

import numpy as np
from numba import njit

from .config import KEYPOINT_CONFIG

# Numba kernels can read module-level numbers, but not dataclass attributes.
MIN_PEAK_LOGIT = KEYPOINT_CONFIG.min_peak_logit
_CENTROID_RADIUS_VOXELS = KEYPOINT_CONFIG.centroid_radius_voxels
_CENTROID_ITERATIONS = KEYPOINT_CONFIG.centroid_iterations


@njit(cache=True, nogil=True)
def find_top_peaks(logits: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the `count` strongest peaks of each heatmap in the (heatmaps, i, j, k) `logits`.

    Return their (heatmaps, count, 3) voxel coordinates and their (heatmaps, count) masses, in descending order of mass.
    A mass is the probability summed around the peak. If a heatmap has fewer peaks, the remaining masses are zero.
    """
    heatmap_count, size_i, size_j, size_k = logits.shape
    positions = np.zeros((heatmap_count, count, 3))
    masses = np.zeros((heatmap_count, count))
    for channel in range(heatmap_count):
        heatmap = logits[channel]
        for i in range(size_i):
            for j in range(size_j):
                for k in range(size_k):
                    if heatmap[i, j, k] > MIN_PEAK_LOGIT and _is_local_maximum(heatmap, i, j, k):
                        position, mass = _compute_centroid(heatmap, i, j, k)
                        _insert_sorted(positions[channel], masses[channel], position, mass)
    return positions, masses


@njit(cache=True)
def _is_local_maximum(heatmap: np.ndarray, i: int, j: int, k: int) -> bool:
    """Compare a voxel with its 26 neighbours. Ties, which are common in bfloat16, go to the lowest index."""
    for other_i in range(max(i - 1, 0), min(i + 2, heatmap.shape[0])):
        for other_j in range(max(j - 1, 0), min(j + 2, heatmap.shape[1])):
            for other_k in range(max(k - 1, 0), min(k + 2, heatmap.shape[2])):
                other = heatmap[other_i, other_j, other_k]
                if other > heatmap[i, j, k] or (other == heatmap[i, j, k] and (other_i, other_j, other_k) < (i, j, k)):
                    return False
    return True


@njit(cache=True)
def _compute_centroid(heatmap: np.ndarray, peak_i: int, peak_j: int, peak_k: int) -> tuple[np.ndarray, float]:
    """Return the (3,) centroid and the mass of a peak, by mean shift in its 5 x 5 x 5 neighbourhood.

    The window is a soft-edged sphere that follows the estimate. A fixed box would bias it towards the voxel centre.
    """
    x = float(peak_i)
    y = float(peak_j)
    z = float(peak_k)
    mass = 0.0
    for _ in range(_CENTROID_ITERATIONS):
        mass = 0.0
        sum_x = 0.0
        sum_y = 0.0
        sum_z = 0.0
        for i in range(max(peak_i - 2, 0), min(peak_i + 3, heatmap.shape[0])):
            for j in range(max(peak_j - 2, 0), min(peak_j + 3, heatmap.shape[1])):
                for k in range(max(peak_k - 2, 0), min(peak_k + 3, heatmap.shape[2])):
                    distance = np.sqrt((i - x) ** 2 + (j - y) ** 2 + (k - z) ** 2)
                    window = min(_CENTROID_RADIUS_VOXELS - distance, 1.0)
                    if window > 0:
                        weight = window / (1 + np.exp(-heatmap[i, j, k]))
                        mass += weight
                        sum_x, sum_y, sum_z = sum_x + weight * i, sum_y + weight * j, sum_z + weight * k
        x, y, z = sum_x / mass, sum_y / mass, sum_z / mass
    return np.array([x, y, z]), mass


@njit(cache=True)
def _insert_sorted(positions: np.ndarray, masses: np.ndarray, position: np.ndarray, mass: float) -> None:
    """Insert a peak into fixed-length arrays that are sorted by descending mass, and discard the weakest peak."""
    index = len(masses)
    while index > 0 and masses[index - 1] < mass:
        index -= 1
        if index + 1 < len(masses):
            masses[index + 1] = masses[index]
            for axis in range(3):
                positions[index + 1, axis] = positions[index, axis]
    if index < len(masses):
        masses[index] = mass
        for axis in range(3):
            positions[index, axis] = position[axis]
