"""The ellipsoidal region of interest (ROI) that registration uses, and the weighted samples within it."""

import numpy as np
from numba import njit

from ..image.sampling import interpolate_trilinear
from ..linear_algebra import compose_affines, compute_column_length, find_bounding_box, invert_affine, transform_point
from .rigid import VALUE, WEIGHT

# In the head frame at 30 weeks. The ROI covers the brain, the inner skull and the eyes, and no maternal tissue.
ROI_CENTRE_MM = np.array([0.0, -3.0, -6.0])
ROI_RADII_MM = np.array([37.0, 47.5, 36.0])
_UNIT_ROI_VOLUME_MM3 = 4 / 3 * np.pi * float(ROI_RADII_MM.prod())
_MIN_SAMPLE_WEIGHT = 0.1


@njit(cache=True)
def compute_lps_from_roi(lps_from_head: np.ndarray, head_scale: float) -> np.ndarray:
    """Return the 4x4 that maps the unit ball onto the ROI of a head of `head_scale` at the 4x4 `lps_from_head`."""
    head_from_roi = np.zeros((4, 4))
    head_from_roi[3, 3] = 1
    for axis in range(3):
        head_from_roi[axis, axis] = head_scale * ROI_RADII_MM[axis]
        head_from_roi[axis, 3] = head_scale * ROI_CENTRE_MM[axis]
    return compose_affines(lps_from_head, head_from_roi)


@njit(cache=True, fastmath=True, nogil=True, error_model="numpy")
def sample_roi(
    values: np.ndarray,
    weights: np.ndarray,
    lps_from_voxel: np.ndarray,
    lps_from_head: np.ndarray,
    roi_scale: float,
    taper_fraction: float,
    max_count: int,
) -> np.ndarray:
    """Sample the 3D `values` and `weights` at about `max_count` voxels at most, on a uniform lattice inside the ROI.

    The ROI at `lps_from_head` is scaled by `roi_scale`. Return the (5, N) samples: positions in the head frame, values
    and weights. The weights fall to 0 over the outer `taper_fraction` of the ROI's radius.
    """
    voxel_from_roi = compose_affines(invert_affine(lps_from_voxel), compute_lps_from_roi(lps_from_head, roi_scale))
    roi_from_voxel = invert_affine(voxel_from_roi)
    head_from_voxel = compose_affines(invert_affine(lps_from_head), lps_from_voxel)
    voxel_count = _UNIT_ROI_VOLUME_MM3 * roi_scale**3
    for axis in range(3):
        voxel_count /= compute_column_length(lps_from_voxel, axis)
    stride = int(voxel_count / max_count) + 1
    # Neighbouring rows start at different voxels, so that the samples do not lie in a few planes.
    shear_j, shear_i = round(stride ** (1 / 3)), round(stride ** (2 / 3)) | 1
    box = find_bounding_box(voxel_from_roi, values.shape)
    size_i, size_j, size_k = box[0, 1] - box[0, 0] + 1, box[1, 1] - box[1, 0] + 1, box[2, 1] - box[2, 0] + 1
    samples = np.empty((5, size_i * size_j * (size_k // stride + 1)), np.float32)
    count = 0
    for i in range(box[0, 0], box[0, 1] + 1):
        for j in range(box[1, 0], box[1, 1] + 1):
            for k in range(box[2, 0] + (shear_i * i + shear_j * j) % stride, box[2, 1] + 1, stride):
                u, v, w = transform_point(roi_from_voxel, i, j, k)
                depth = 1 - np.sqrt(u * u + v * v + w * w)
                if depth > _MIN_SAMPLE_WEIGHT * taper_fraction:
                    samples[0, count], samples[1, count], samples[2, count] = transform_point(head_from_voxel, i, j, k)
                    samples[VALUE, count] = values[i, j, k]
                    samples[WEIGHT, count] = weights[i, j, k] * min(depth / (taper_fraction + 1e-9), 1.0)
                    count += 1
    return samples[:, :count].copy()


@njit(cache=True, fastmath=True, nogil=True)
def weight_samples(samples: np.ndarray, weights: np.ndarray, voxel_from_head: np.ndarray) -> np.ndarray:
    """Multiply the weights of `samples` by the 3D `weights`, into which `voxel_from_head` maps them.

    Return the samples that keep a useful weight. The others have residuals near zero, which would bias the robust
    estimate of the noise.
    """
    kept = np.empty_like(samples)
    count = 0
    for n in range(samples.shape[1]):
        i, j, k = transform_point(voxel_from_head, float(samples[0, n]), float(samples[1, n]), float(samples[2, n]))
        for row in range(len(samples)):
            kept[row, count] = samples[row, n]
        kept[WEIGHT, count] *= interpolate_trilinear(weights, i, j, k)
        count += kept[WEIGHT, count] > _MIN_SAMPLE_WEIGHT
    return kept[:, :count].copy()
