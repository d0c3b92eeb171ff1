"""Runs the head network, which regresses the head's pose and scale from a crop around an initial pose."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from ...engines import BatchSizes, Runner
from ...proto.transforms import LEFT_RIGHT_MIRROR, find_nearest_rotation, make_affine, transform_points
from ..image.image import Image
from ..keypoints.channels import make_input_from_output
from ..manifest import UNSCALED_HEAD_ERRORS, HeadErrorCalibration
from . import crop

HEAD_BATCH_SIZES = BatchSizes(exported=1, compiled=(1, 4))
"""A detection runs groups of four initial orientations."""
_HEAD_SCALE_RANGE = 0.4, 1.5  # wider than the range of real heads, so that validation can reject an implausible scale


class HeadPrediction(NamedTuple):
    """An output of the head network, or an initial pose for it."""

    lps_from_head: np.ndarray
    head_scale: float
    """The head's linear size relative to that at 30 weeks."""
    head_probability: float = 0.0
    predicted_error_mm: float = np.inf
    predicted_error_deg: float = np.inf
    """The network's own estimates of its mean position and orientation errors, after calibration."""

    @property
    def brain_mm(self) -> np.ndarray:
        """The brain centre in LPS."""
        return self.lps_from_head[:3, 3]

    def apply_perturbation(self, perturbation: np.ndarray) -> HeadPrediction:
        """Return a copy moved by the 4x4 rigid transform `perturbation`, given in the head frame."""
        return self._replace(lps_from_head=self.lps_from_head @ perturbation)


class HeadPoseRegressor:
    """The head network with its pre- and postprocessing. Every `image` is a normalized image.

    `network` must accept any batch size. `calibration` comes from the manifest, and scales the predicted errors.
    """

    def __init__(self, network: Runner, calibration: HeadErrorCalibration = UNSCALED_HEAD_ERRORS) -> None:
        self._network = network
        self._calibration = calibration

    def replace_calibration(self, calibration: HeadErrorCalibration) -> HeadPoseRegressor:
        """Return a regressor that shares this one's network and applies `calibration`."""
        return HeadPoseRegressor(self._network, calibration)

    def predict_poses(
        self, image: Image, initials: Sequence[HeadPrediction], are_mirrored: Sequence[bool]
    ) -> list[HeadPrediction]:
        """Run one inference on the crop of `image` at each of the poses `initials`.

        A crop whose flag in `are_mirrored` is set is flipped from left to right, for a partly independent error.
        """
        mirrors = [LEFT_RIGHT_MIRROR if is_mirrored else np.eye(4) for is_mirrored in are_mirrored]
        affines = [
            crop.compute_lps_from_crop(initial.lps_from_head @ mirror, initial.head_scale)
            for initial, mirror in zip(initials, mirrors, strict=True)
        ]
        outputs = self._run_network(image, affines)[0].astype(float)
        return list(map(self._decode_output, outputs, initials, affines, mirrors, strict=True))

    def predict_pose(self, image: Image, initial: HeadPrediction, mirrored: bool = False) -> HeadPrediction:
        """Do the same as `predict_poses` for one pose `initial`."""
        return self.predict_poses(image, [initial], [mirrored])[0]

    def iterate_poses(
        self, image: Image, predictions: list[HeadPrediction], iterations: int
    ) -> Iterator[list[HeadPrediction]]:
        """Yield `iterations` refinements of `predictions`, each from the previous one and every second one mirrored."""
        for iteration in range(iterations):
            predictions = self.predict_poses(image, predictions, len(predictions) * [iteration % 2 == 1])
            yield predictions

    def refine_pose(self, image: Image, initial: HeadPrediction, iterations: int) -> HeadPrediction:
        """Return the last result of `iterate_poses` for one pose `initial`."""
        *_, [prediction] = self.iterate_poses(image, [initial], iterations)
        return prediction

    def predict_brain_logits(self, image: Image, lps_from_head: np.ndarray, head_scale: float) -> Image:
        """Return logits around the pose `lps_from_head` that are positive in the brain and the surrounding fluid."""
        lps_from_crop = crop.compute_lps_from_crop(lps_from_head, head_scale)
        logits = self._run_network(image, [lps_from_crop])[1][0, 0]
        return Image(logits.copy(), lps_from_crop @ make_input_from_output(crop.MASK_STRIDE))

    def _run_network(self, image: Image, crop_affines: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        side = crop.SIDE_VOXELS
        crops = [image.resample_to_grid(lps_from_crop, (side, side, side)).data for lps_from_crop in crop_affines]
        return self._network.run(np.array(crops)[:, None])

    def _decode_output(
        self, output: np.ndarray, initial: HeadPrediction, lps_from_crop: np.ndarray, mirror: np.ndarray
    ) -> HeadPrediction:
        rotation = find_nearest_rotation(lps_from_crop[:3, :3] @ output[crop.AXES].reshape(3, 3) @ mirror[:3, :3])
        brain_voxel = (crop.SIDE_VOXELS - 1) / 2 + crop.FEATURE_STRIDE * output[crop.OFFSET]
        error_voxels = np.exp(output[crop.LOG_ERROR_OFFSET]) * crop.FEATURE_STRIDE * self._calibration.position_factor
        error_rad = np.exp(output[crop.LOG_ERROR_RAD]) * self._calibration.orientation_factor
        return HeadPrediction(
            lps_from_head=make_affine(rotation, transform_points(lps_from_crop, brain_voxel)),
            head_scale=float(np.clip(initial.head_scale * np.exp(output[crop.LOG_SCALE]), *_HEAD_SCALE_RANGE)),
            head_probability=float(expit(output[crop.HEAD_LOGIT])),
            predicted_error_mm=float(error_voxels * crop.VOXEL_MM * initial.head_scale),
            predicted_error_deg=float(np.degrees(error_rad)),
        )


def average_predictions(predictions: Sequence[HeadPrediction]) -> HeadPrediction:
    """Return the mean of each field of `predictions`, with the mean rotation projected onto a rotation matrix."""
    lps_from_head, *scalars = (np.mean(values, axis=0) for values in zip(*predictions, strict=True))
    lps_from_head[:3, :3] = find_nearest_rotation(lps_from_head[:3, :3])
    return HeadPrediction(lps_from_head, *map(float, scalars))
