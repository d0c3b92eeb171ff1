"""Registers the early and the late slices of a volume separately, which measures the head's motion within it."""

import numpy as np

from ...proto import Volume
from ...proto.transforms import compute_rotation_angle_deg
from ..image.image import Image
from ..linear_algebra import invert_affine
from .filtering import UNFILTERED, UNFILTERED_RATIO, FilteredImage
from .reference import CAPTURE_STAGE, Reference, Stage
from .rigid import RegistrationResult

# Smoothing would mix the slice packages.
_PACKAGE_STAGE = Stage(UNFILTERED_RATIO, 1.2, 2600, 6, taper_fraction=0.2)
_PACKAGE_CAPTURE_STAGE = Stage(UNFILTERED, 1.0, 1200, 10)
# Outside these limits, a package may have moved beyond the range of `_PACKAGE_STAGE`.
_MIN_CAPTURED_CORRELATION = 0.6
_MAX_CAPTURED_ROTATION_DEG = 8.0
_PACKAGE_FRACTION = 0.35  # of the acquisition time; motion during the slices in between would blur both packages


def find_slice_axis(image: Image, slice_normal: np.ndarray) -> int:
    """Return the voxel axis of `image` that is most parallel to the LPS vector `slice_normal`."""
    return int(np.abs(slice_normal @ image.lps_from_voxel[:3, :3] / image.voxel_mm).argmax())


def register_slice_packages(
    reference: Reference, image: FilteredImage, volume: Volume, lps_from_head: np.ndarray
) -> tuple[RegistrationResult, RegistrationResult]:
    """Register the early and the late slices of `image`, a part of `volume`, from the 4x4 pose `lps_from_head`.

    If `volume` has no slice times, the two packages are the even and the odd slices.
    """
    slice_from_lps, packages = _assign_packages(reference, image, volume, lps_from_head)

    def run_stage(stage: Stage, pose: np.ndarray, package_indices: list[int]) -> list[RegistrationResult]:
        samples = reference.draw_samples(image, pose, stage)
        sample_packages = packages.take(_find_slices(slice_from_lps, samples, pose), mode="clip")
        subsets = (samples.compress(sample_packages == index, axis=1) for index in package_indices)
        return [reference.register_samples(subset, pose, stage) for subset in subsets]

    results = run_stage(_PACKAGE_STAGE, lps_from_head, [0, 1])
    for index, direct in enumerate(results):
        rotation_deg = compute_rotation_angle_deg(direct.lps_from_head, lps_from_head)
        if direct.correlation < _MIN_CAPTURED_CORRELATION or rotation_deg > _MAX_CAPTURED_ROTATION_DEG:
            (captured,) = run_stage(_PACKAGE_CAPTURE_STAGE, lps_from_head, [index])
            (refined,) = run_stage(_PACKAGE_STAGE, captured.lps_from_head, [index])
            results[index] = max(direct, refined, key=lambda result: result.correlation)
    return results[0], results[1]


def _assign_packages(
    reference: Reference, image: FilteredImage, volume: Volume, lps_from_head: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (4,) affine row that gives a slice index, and each slice's package: 0 early, 1 late or -1 neither."""
    times_s = volume.slice_times_s
    if times_s is None or not np.ptp(times_s):
        source = image.source.image  # thin slices have been binned in it
        axis = find_slice_axis(source, volume.lps_from_voxel[:3, 2])
        return invert_affine(source.lps_from_voxel)[axis], np.arange(source.data.shape[axis]) % 2
    slice_from_lps = np.linalg.inv(volume.lps_from_voxel)[2]
    head_slices = _find_slices(
        slice_from_lps, reference.draw_samples(image, lps_from_head, CAPTURE_STAGE), lps_from_head
    )
    head_times_s = times_s.take(head_slices, mode="clip") if len(head_slices) else times_s
    early_s, late_s = np.quantile(head_times_s, [_PACKAGE_FRACTION, 1 - _PACKAGE_FRACTION])
    return slice_from_lps, np.select([times_s <= early_s, times_s >= late_s], [0, 1], -1)


def _find_slices(slice_from_lps: np.ndarray, samples: np.ndarray, lps_from_head: np.ndarray) -> np.ndarray:
    """Return the slice index of each of `samples`, which are in the head frame at `lps_from_head`."""
    slice_from_head = (slice_from_lps @ lps_from_head).astype(np.float32)
    return (slice_from_head[:3] @ samples[:3] + (slice_from_head[3] + 0.5)).astype(int)
