"""Detection of the EPI Nyquist ghost, a low-intensity copy of the anatomy shifted by half the field of view.

Bias-field correction amplifies a ghost, so the keypoint network can detect a second brain in it.
"""

import numpy as np

from ...proto import Volume
from ...proto.transforms import transform_points

_ROI_RADIUS_MM = 40.0  # half the side of the compared region
_MIN_ROI_SIDE_VOXELS = 3
_MAX_GHOST_INTENSITY_RATIO = 0.5  # median intensity of a ghost divided by that of its source
_MIN_GRADIENT_SIGN_CORRELATION = 0.1  # unrelated anatomy gives values within a few hundredths of zero


def is_nyquist_ghost(volume: Volume, point_mm: np.ndarray) -> bool:
    """Return True if the region of `volume` around the (3,) LPS position `point_mm` is a Nyquist ghost.

    The phase-encoding axis is unknown, so all three axes are tested.
    """
    shape = np.array(volume.data.shape)
    centre = transform_points(np.linalg.inv(volume.lps_from_voxel), point_mm)
    radius_voxels = _ROI_RADIUS_MM / volume.voxel_mm
    start, stop = np.clip([centre - radius_voxels, centre + radius_voxels], 0, shape).astype(int)
    if np.any(stop - start < _MIN_ROI_SIDE_VOXELS):
        return False

    def extract_wrapped_roi(shift_voxels: np.ndarray) -> np.ndarray:
        indices = [(np.arange(start[axis], stop[axis]) - shift_voxels[axis]) % shape[axis] for axis in range(3)]
        return volume.data[np.ix_(*indices)].astype(np.float32)

    roi = extract_wrapped_roi(np.zeros(3, int))
    for half_fov_shift in np.diag(shape // 2):
        source = extract_wrapped_roi(half_fov_shift)
        is_darker = np.median(roi) < _MAX_GHOST_INTENSITY_RATIO * np.median(source)
        if is_darker and _compute_gradient_sign_correlation(roi, source) > _MIN_GRADIENT_SIGN_CORRELATION:
            return True
    return False


def _compute_gradient_sign_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Correlate only the signs of the gradients, so that strong maternal edges do not outweigh weak ghost edges."""
    return float(np.mean(np.sign(np.gradient(first)) * np.sign(np.gradient(second))))
