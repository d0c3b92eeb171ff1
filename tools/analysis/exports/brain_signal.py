"""The motion-corrected signal of the brain, and the confounds that are computed from it."""

import numpy as np
from scipy.ndimage import map_coordinates

from ....proto import Pose, Volume
from ....proto.pose import get_keypoint_array
from ....proto.transforms import transform_points
from ....tracker.body.growth import estimate_head_scale
from ..head_motion import HeadFrameChain

_SPHERE_RADIUS_MM = 30.0  # A sphere of this radius around the brain centre lies within a 30-week brain.
_SAMPLES_PER_DIAMETER = 15
_INTERQUARTILE_RANGE_PER_SD = 1.349  # for a normal distribution
_MIN_VOLUME_COUNT = 3  # for an SD and an autocorrelation


class BrainSignalSampler:
    """Samples each volume of one series at about 1,400 points that are fixed in the brain."""

    def __init__(self) -> None:
        self._frame_chain = HeadFrameChain()
        self._points_mm: np.ndarray | None = None

    def sample_volume(self, pose: Pose, volume: Volume) -> np.ndarray | None:
        """Return the (points,) intensities of `volume`, NaN outside it, or None if `pose` has no valid head."""
        lps_from_head = self._frame_chain.convert_pose(pose)
        if lps_from_head is None:
            return None
        if self._points_mm is None:
            grid = np.linspace(-1, 1, _SAMPLES_PER_DIAMETER)[np.indices([_SAMPLES_PER_DIAMETER] * 3).reshape(3, -1).T]
            head_scale = np.nan_to_num(estimate_head_scale(get_keypoint_array(pose)), nan=1.0)  # NaN for a phantom
            self._points_mm = _SPHERE_RADIUS_MM * head_scale * grid[np.linalg.norm(grid, axis=1) <= 1]
        voxels = transform_points(np.linalg.solve(volume.lps_from_voxel, lps_from_head), self._points_mm)
        return map_coordinates(volume.data, voxels.T, np.float32, order=1, cval=np.nan)


def compute_signal_confounds(samples_by_row: list[np.ndarray | None]) -> dict[str, np.ndarray]:
    """Return the (rows,) columns `dvars` and `std_dvars`, which are NaN in the rows without samples.

    As in fMRIPrep, `dvars` refers to a median intensity of 1000, and `std_dvars` is divided by the value that each
    point's robust SD and autocorrelation predict (Nichols 2013). A difference refers to the previous sampled row.
    """
    dvars, std_dvars = np.full((2, len(samples_by_row)), np.nan)
    rows = [row for row, samples in enumerate(samples_by_row) if samples is not None]
    if len(rows) >= _MIN_VOLUME_COUNT:
        signal = np.array([samples_by_row[row] for row in rows], float)
        signal = signal[:, np.isfinite(signal).all(0)]
        if signal.size and (median_intensity := np.median(signal)) > 0:
            signal *= 1000 / median_intensity
            dvars[rows[1:]] = np.sqrt(np.mean(np.diff(signal, axis=0) ** 2, axis=1))
            lower_quartile, upper_quartile = np.percentile(signal, [25, 75], axis=0)
            robust_sd = (upper_quartile - lower_quartile) / _INTERQUARTILE_RANGE_PER_SD
            centred = signal - signal.mean(0)
            autocorrelation = np.sum(centred[1:] * centred[:-1], 0) / np.maximum(np.sum(centred**2, 0), 1e-12)
            std_dvars = dvars / (np.mean(robust_sd * np.sqrt(2 * (1 - autocorrelation))) or np.nan)
    return {"dvars": dvars, "std_dvars": std_dvars}
