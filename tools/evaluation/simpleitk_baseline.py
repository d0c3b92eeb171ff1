"""The baseline for head motion: SimpleITK's rigid registration, with the labelled head as its mask."""

from collections.abc import Sequence
from itertools import pairwise
from time import perf_counter
from typing import Literal, NamedTuple

import numpy as np
import SimpleITK

from ...proto import Volume
from ...proto.transforms import compute_pose_distance, make_affine, transform_points
from ...tracker.registration.roi import compute_lps_from_roi
from .navigator_benchmark import Trial
from .navigator_series import LabelledVolume

_LOCAL_MEAN_FLOOR = 0.02
"""This fraction of the mean signal is added to the local mean, which keeps the division finite."""
_CROP_MARGIN_VOXELS = 2
"""A cropped fixed image extends this far beyond the mask, for smoothing and gradients."""


class SimpleItkSettings(NamedTuple):
    """The options of a registration. The defaults are those of the navigator benchmark, whose motions are small."""

    metric: Literal["mutual_information", "correlation", "local_correlation"] = "mutual_information"
    gradient_tolerance: float = 1e-4
    """The optimizer stops if the magnitude of the metric's gradient is below this."""
    local_mean_sd_mm: float | None = None
    """If set, both images are divided by their Gaussian local mean of this SD, which removes the bias field."""
    smooths_gradients: bool = True
    """Whether image gradients come from a Gaussian filter. Otherwise they are central differences."""
    mask_scale: float = 1.1
    """Size of the mask relative to the tracker's region of interest."""
    smoothing_sds_mm: tuple[float, ...] = (0.0,)
    """The Gaussian smoothing at each level. No level is subsampled, because a head spans only 15 voxels."""
    is_cropped: bool = False
    """Whether the fixed image is cropped to the mask, which is faster and scales the rotations to the head's size."""
    starts_at_previous_pose: bool = False
    """Whether a registration starts from the true pose in the previous volume. Otherwise it starts from the first."""


NAVIGATOR_SETTINGS = SimpleItkSettings()
SERIES_SETTINGS = SimpleItkSettings(
    "correlation",
    gradient_tolerance=1e-8,
    local_mean_sd_mm=6.0,
    smooths_gradients=False,
    is_cropped=True,
    starts_at_previous_pose=True,
)
"""The settings of the series benchmark, which had the most poses within tolerance on the training scans."""


def run_simpleitk_trials(
    series: Sequence[LabelledVolume], head_scale: float, settings: SimpleItkSettings = NAVIGATOR_SETTINGS
) -> list[Trial]:
    """Register each later volume of `series` to the first with `settings`, and return its error and time.

    `head_scale` is the head's size relative to 30 weeks.
    """
    reference = series[0]
    fixed_image, mask = _create_fixed_images(reference, head_scale, settings)
    brain_mm = reference.lps_from_head[:3, 3]
    trials = []
    for previous, (volume, true_lps_from_head) in pairwise(series):
        start_s = perf_counter()
        transform = SimpleITK.Euler3DTransform(brain_mm.tolist())
        if settings.starts_at_previous_pose:
            transform.SetMatrix((previous.lps_from_head[:3, :3] @ reference.lps_from_head[:3, :3].T).ravel().tolist())
            transform.SetTranslation((previous.lps_from_head[:3, 3] - brain_mm).tolist())
        # Optimizing a correction to the initial pose keeps the Euler angles far from gimbal lock.
        correction = SimpleITK.Euler3DTransform(brain_mm.tolist())
        registration = _create_registration(mask, correction, settings)
        registration.SetMovingInitialTransform(transform)
        registration.Execute(fixed_image, _preprocess_volume(volume, settings))
        step_ms = 1000 * (perf_counter() - start_s)
        lps_from_head = _convert_to_affine(transform) @ _convert_to_affine(correction) @ reference.lps_from_head
        error = np.array(compute_pose_distance(lps_from_head, true_lps_from_head))
        trials.append(Trial(error, np.full(2, np.nan), step_ms))
    return trials


def _create_fixed_images(
    reference: LabelledVolume, head_scale: float, settings: SimpleItkSettings
) -> tuple[SimpleITK.Image, SimpleITK.Image]:
    """Return the image of `reference` and the mask of its labelled head."""
    volume = reference.volume
    voxels = np.moveaxis(np.indices(volume.data.shape), 0, -1)
    roi_from_lps = np.linalg.inv(compute_lps_from_roi(reference.lps_from_head, settings.mask_scale * head_scale))
    is_inside = np.linalg.norm(transform_points(roi_from_lps @ volume.lps_from_voxel, voxels), axis=-1) < 1
    image, mask = _preprocess_volume(volume, settings), _convert_to_sitk_image(volume, is_inside.astype(np.uint8))
    if not settings.is_cropped:
        return image, mask
    start = np.maximum(voxels[is_inside].min(0) - _CROP_MARGIN_VOXELS, 0)
    stop = np.minimum(voxels[is_inside].max(0) + 1 + _CROP_MARGIN_VOXELS, volume.data.shape)
    box = tuple(map(slice, start.tolist(), stop.tolist(), strict=True))
    return image[box], mask[box]


def _create_registration(
    mask: SimpleITK.Image, transform: SimpleITK.Transform, settings: SimpleItkSettings
) -> SimpleITK.ImageRegistrationMethod:
    """Return a registration that samples the fixed image within `mask` and optimizes `transform` in place."""
    registration = SimpleITK.ImageRegistrationMethod()
    match settings.metric:
        case "mutual_information":
            registration.SetMetricAsMattesMutualInformation(numberOfHistogramBins=32)
        case "correlation":
            registration.SetMetricAsCorrelation()
        case "local_correlation":
            registration.SetMetricAsANTSNeighborhoodCorrelation(radius=1)
    registration.SetMetricFixedMask(mask)
    registration.SetMetricUseFixedImageGradientFilter(settings.smooths_gradients)
    registration.SetMetricUseMovingImageGradientFilter(settings.smooths_gradients)
    registration.SetInterpolator(SimpleITK.sitkLinear)
    registration.SetOptimizerAsRegularStepGradientDescent(
        learningRate=2.0, minStep=0.01, numberOfIterations=200, gradientMagnitudeTolerance=settings.gradient_tolerance
    )
    registration.SetOptimizerScalesFromPhysicalShift()
    registration.SetShrinkFactorsPerLevel([1] * len(settings.smoothing_sds_mm))
    registration.SetSmoothingSigmasPerLevel(settings.smoothing_sds_mm)
    registration.SetInitialTransform(transform, inPlace=True)
    return registration


def _preprocess_volume(volume: Volume, settings: SimpleItkSettings) -> SimpleITK.Image:
    image = _convert_to_sitk_image(volume, volume.data.astype(np.float32))
    if settings.local_mean_sd_mm is None:
        return image
    local_mean = SimpleITK.SmoothingRecursiveGaussian(image, settings.local_mean_sd_mm)
    return image / (local_mean + _LOCAL_MEAN_FLOOR * float(volume.data.mean()))


def _convert_to_affine(transform: SimpleITK.Euler3DTransform) -> np.ndarray:
    return make_affine(np.reshape(transform.GetMatrix(), (3, 3)), transform.TransformPoint((0, 0, 0)))


def _convert_to_sitk_image(volume: Volume, data: np.ndarray) -> SimpleITK.Image:
    """Return `data` (ni, nj, nk) with the geometry of `volume`."""
    image = SimpleITK.GetImageFromArray(data.T)
    image.SetSpacing(volume.voxel_mm.tolist())
    image.SetDirection((volume.lps_from_voxel[:3, :3] / volume.voxel_mm).ravel().tolist())
    image.SetOrigin(volume.lps_from_voxel[:3, 3].tolist())
    return image
