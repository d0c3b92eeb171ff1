"""Matplotlib figures of a pose overlaid on planes through its volume."""

import numpy as np
from matplotlib.axes import Axes

from ...proto import Pose, Volume
from ...proto.pose import get_confidence_array, get_keypoint_array
from ...proto.transforms import make_affine, transform_points
from ...tracker.image.bias_field import correct_bias_field
from ...tracker.image.image import Image
from ...tracker.keypoints.confidence import MIN_REPORTING_CONFIDENCE
from .planes import BONES

DISPLAY_WINDOW = 0.25, 1.6
"""The normalized intensities that are displayed as black and as white."""
_PIXEL_SIZE_MM = 1.5
_MASK_LOGIT_THRESHOLD = 0.01  # slightly above 0, the value that resampling gives outside the volume
_MASK_COLOUR = "#a3e635"
_GROUND_TRUTH_COLOUR = "#4ade80"


class PoseOverlay:
    """Draws planes of one volume with its skeleton, and optionally with ground-truth keypoints and a mask contour."""

    def __init__(
        self, volume: Volume, pose: Pose, truth_mm: np.ndarray | None = None, mask_logits: Image | None = None
    ) -> None:
        """Prepare to draw `pose` on `volume`. `truth_mm` has shape (16, 3), in LPS."""
        self._normalized_image = correct_bias_field(Image(volume.data, volume.lps_from_voxel))
        self._keypoints_mm = get_keypoint_array(pose)
        self._is_detected = get_confidence_array(pose) >= MIN_REPORTING_CONFIDENCE
        self._truth_mm = truth_mm
        self._mask_logits = mask_logits

    def draw_plane(self, axes: Axes, lps_from_plane: np.ndarray, width_mm: float, depth_mm: float = np.inf) -> None:
        """Draw a square of side `width_mm` in the xy plane of the (4, 4) `lps_from_plane` on `axes`.

        Only keypoints within `depth_mm` of the plane are drawn. A bone with a low-confidence end is dotted, and
        ground-truth keypoints are crosses.
        """
        limits_mm = -width_mm / 2, width_mm / 2
        extent_mm = (*limits_mm, *limits_mm)
        pixels = np.interp(_resample_plane(self._normalized_image, lps_from_plane, width_mm), DISPLAY_WINDOW, (0, 1))
        axes.imshow(pixels, "gray", vmin=0, vmax=1, origin="lower", extent=extent_mm)
        if self._mask_logits:
            logits = _resample_plane(self._mask_logits, lps_from_plane, width_mm)
            if logits.max() > _MASK_LOGIT_THRESHOLD:
                axes.contour(logits, [_MASK_LOGIT_THRESHOLD], colors=_MASK_COLOUR, linewidths=0.5, extent=extent_mm)

        plane_from_lps = np.linalg.inv(lps_from_plane)
        points_mm = transform_points(plane_from_lps, self._keypoints_mm)
        is_in_plane = np.abs(points_mm[:, 2]) < depth_mm
        for endpoints, colour in BONES:
            if is_in_plane[endpoints].all():
                line_style = "-" if self._is_detected[endpoints].all() else ":"
                axes.plot(*points_mm[endpoints, :2].T, line_style, color=colour, linewidth=1.3)
        axes.plot(*points_mm[is_in_plane & self._is_detected, :2].T, "o", color="white", markersize=3)
        if self._truth_mm is not None:
            truth_mm = transform_points(plane_from_lps, self._truth_mm)
            is_truth_in_plane = np.abs(truth_mm[:, 2]) < depth_mm
            axes.plot(*truth_mm[is_truth_in_plane, :2].T, "+", color=_GROUND_TRUTH_COLOUR, markersize=7)
        axes.set(xlim=limits_mm, ylim=limits_mm, xticks=[], yticks=[])


def _resample_plane(image: Image, lps_from_plane: np.ndarray, width_mm: float) -> np.ndarray:
    """Resample `image` on a square of side `width_mm`, centred on the plane's origin. The result is indexed [y, x]."""
    side_pixels = round(width_mm / _PIXEL_SIZE_MM) + 1
    plane_from_pixel = make_affine(_PIXEL_SIZE_MM * np.eye(3), np.array([-width_mm / 2, -width_mm / 2, 0]))
    return image.resample_to_grid(lps_from_plane @ plane_from_pixel, (side_pixels, side_pixels, 1)).data[:, :, 0].T
