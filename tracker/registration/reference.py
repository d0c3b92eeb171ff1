"""A reference image of the head, and the registration of later volumes to it."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..image.saturation_bands import BandCorrectedImage
from ..linear_algebra import invert_affine
from .double_image import DoubleImageDetector
from .filtering import (
    LOCAL_MEAN,
    SAMPLE_WEIGHT,
    SMOOTHED,
    SMOOTHED_RATIO,
    UNFILTERED,
    UNFILTERED_RATIO,
    FilteredImage,
    filter_image,
    smooth_box,
)
from .rigid import WEIGHT, RegistrationResult, linearize_samples, register_samples
from .roi import sample_roi, weight_samples
from .signal_void import compute_void_weights


class Stage(NamedTuple):
    """The settings of one Gauss-Newton run. `sample_roi` describes most of them."""

    channel: int
    roi_scale: float
    max_sample_count: int
    max_iterations: int
    taper_fraction: float = 0.0
    is_robust: bool = True


# Local normalization removes the smooth intensity changes that stay fixed in the scanner, and makes the correlation
# of a wrong pose low. It also narrows the capture range, so the capture stage uses the blur itself. The larger
# ROI includes the skull, which is the strongest feature of a locally normalized image.
CAPTURE_STAGE = Stage(LOCAL_MEAN, 1.0, 600, 10)
COARSE_STAGE = Stage(SMOOTHED_RATIO, 1.25, 1300, 10, taper_fraction=0.3)
FINE_STAGE = Stage(SMOOTHED_RATIO, 1.3, 6000, 8, taper_fraction=0.4)
UNFILTERED_STAGES = Stage(SMOOTHED, 1.0, 800, 20), Stage(SMOOTHED, 1.0, 4500, 6)


class Reference:
    """The head of `head_scale` at the 4x4 pose `lps_from_head` in `image`.

    `mask_void` excludes a signal void in the brain from every registration. It requires an anatomical head frame.
    """

    def __init__(
        self, image: BandCorrectedImage, lps_from_head: np.ndarray, head_scale: float, mask_void: bool = False
    ) -> None:
        self.lps_from_head = lps_from_head = np.ascontiguousarray(lps_from_head)
        self.head_scale = head_scale = float(head_scale)
        self.image = filter_image(image, lps_from_head[:3, 3], head_scale)
        self._voxel_from_lps = invert_affine(self.image.lps_from_voxel)
        self._voxel_from_head = self._voxel_from_lps @ lps_from_head
        smoothed, local_mean, lps_from_upsampled, _ = smooth_box(image.image, lps_from_head[:3, 3], head_scale, 2)
        self._upsampled = {UNFILTERED: smoothed, SMOOTHED: smoothed, LOCAL_MEAN: local_mean}
        self._upsampled |= dict.fromkeys([UNFILTERED_RATIO, SMOOTHED_RATIO], smoothed / local_mean)
        self._upsampled_from_head = invert_affine(lps_from_upsampled) @ lps_from_head
        self._void_weights = None
        if mask_void:
            self._void_weights = compute_void_weights(self.image.get_channel(SMOOTHED), lps_from_head, head_scale)
        self.void_fraction = 0.0
        """The fraction of the registration's sample weights that is masked because of signal voids."""
        if self._void_weights is not None:
            samples = _sample_image(self.image, lps_from_head, head_scale, CAPTURE_STAGE)
            unmasked = weight_samples(samples, self._void_weights, self._voxel_from_head)
            self.void_fraction = float(1 - unmasked[WEIGHT].sum() / samples[WEIGHT].sum())
            self.image.channels[SAMPLE_WEIGHT] *= self._void_weights

    @cached_property
    def double_image_detector(self) -> DoubleImageDetector:
        """The detector of a second copy of this head, which only a weakly correlated volume needs."""
        return DoubleImageDetector(self.image, self.lps_from_head, self.head_scale)

    def register_image(self, image: BandCorrectedImage, initial_pose: np.ndarray) -> RegistrationResult:
        """Register `image` from the 4x4 `initial_pose` without local normalization, as sparse slices require."""
        filtered = filter_image(image, initial_pose[:3, 3], self.head_scale)
        return self.run_stages(filtered, initial_pose, UNFILTERED_STAGES)

    def run_stages(self, image: FilteredImage, initial_pose: np.ndarray, stages: Sequence[Stage]) -> RegistrationResult:
        """Register `image` from the 4x4 `initial_pose`, each of `stages` starting from the result of the previous."""
        pose = np.ascontiguousarray(initial_pose)
        for stage in stages:
            result = self.register_samples(self.draw_samples(image, pose, stage), pose, stage)
            pose = result.lps_from_head
        return result

    def draw_samples(self, image: FilteredImage, pose: np.ndarray, stage: Stage) -> np.ndarray:
        """Return the (5, N) weighted samples of `image` that `stage` fits, in the head frame at the 4x4 `pose`."""
        samples = _sample_image(image, pose, self.head_scale, stage)
        if self._void_weights is not None:  # the void has the same LPS position in both images
            samples = weight_samples(samples, self._void_weights, self._voxel_from_lps @ pose)
        if self._void_weights is not None or self.image.source.bands:
            samples = weight_samples(samples, self.image.channels[SAMPLE_WEIGHT], self._voxel_from_head)
        return samples

    def register_samples(self, samples: np.ndarray, pose: np.ndarray, stage: Stage) -> RegistrationResult:
        """Run `stage` on `samples`, which `draw_samples` returned for the same `pose` and `stage`."""
        reference, voxel_from_head = self._upsampled[stage.channel], self._upsampled_from_head
        return RegistrationResult(
            *register_samples(reference, voxel_from_head, samples, pose, stage.max_iterations, stage.is_robust)
        )

    def linearize_samples(self, samples: np.ndarray, stage: Stage) -> np.ndarray:
        """Return the result of `rigid.linearize_samples` for `samples`, drawn for `stage` at their registered pose."""
        return linearize_samples(self._upsampled[stage.channel], self._upsampled_from_head, samples)


def _sample_image(image: FilteredImage, pose: np.ndarray, head_scale: float, stage: Stage) -> np.ndarray:
    values, weights = image.channels[stage.channel], image.channels[SAMPLE_WEIGHT]
    roi_scale = stage.roi_scale * head_scale
    return sample_roi(
        values, weights, image.lps_from_voxel, pose, roi_scale, stage.taper_fraction, stage.max_sample_count
    )
