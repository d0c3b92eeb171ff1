"""Augmentation of whole scans: geometric distortion, and the artefacts and resolutions of other protocols."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter

from ...proto.keypoints import BRAIN, EYES, HEAD
from ...proto.transforms import transform_points
from ...tracker.image.image import Image
from ...tracker.image.preprocessing import preprocess_image
from ..simulation import artefacts, degradations
from ..simulation.exam import LabelledImage
from ..simulation.scanner_fields import draw_void_gain

VOXEL_RANGE_MM = (1.5, 8.0)
"""The voxel sizes that a model trained with these augmentations supports."""
_MIN_HEAD_SCALE = 0.52  # that of 18 weeks
_MAX_VOXEL_MM = 11.5  # at a head scale of 1; coarser voxels show nothing to learn from
_MAX_LABEL_DISTANCE_MM = 400.0  # from the image centre; the labels of an empty uterus are placed further away


class AugmentationProbabilities(NamedTuple):
    """The probability of each degradation."""

    low_resolution: float
    saturation_band: float
    shrinking: float
    """Applies to real scans only, which are all of older fetuses."""
    slab: float
    """Cropping of the field of view along the slice axis."""
    t2_contrast: float
    """Applies to simulated scans only."""
    signal_void: float
    """A void at the edge of the brain."""
    corrupted_slices: float
    """Spike stripes or signal dropout in slices through the brain."""


BODY_AUGMENTATION = AugmentationProbabilities(
    0.36, 0.36, shrinking=0.2, slab=0.12, t2_contrast=0.05, signal_void=0.15, corrupted_slices=0.1
)
HEAD_AUGMENTATION = AugmentationProbabilities(
    0.62, 0.6, shrinking=0.4, slab=0.2, t2_contrast=0.25, signal_void=0.35, corrupted_slices=0.2
)


def find_present_keypoints(scan: LabelledImage) -> np.ndarray:
    """Return whether each keypoint of `scan` is labelled and belongs to a fetus that is in the image."""
    return np.linalg.norm(scan.keypoints_mm - scan.image.centre_mm, axis=1) < _MAX_LABEL_DISTANCE_MM


def distort_scan(scan: LabelledImage, warp_probability: float, rng: np.random.Generator) -> LabelledImage:
    """Return `scan` with a random in-plane elastic warp and random motion between its interleave packages.

    The warp is applied with `warp_probability`. The image and the masks of `scan` are modified in place.
    """
    image = scan.image
    keypoints_voxel = transform_points(np.linalg.inv(image.lps_from_voxel), scan.keypoints_mm)
    if rng.random() < warp_probability:
        arrays = [layer.data for layer in (image, scan.body_mask, scan.brain_mask) if layer]
        for axis in range(2):
            amplitude_voxels = rng.uniform(0, 3.5) * scan.head_scale / float(image.voxel_mm[axis])
            shift_voxels = amplitude_voxels * artefacts.draw_smooth_noise(rng, image.data.shape, 0.9)
            artefacts.apply_distortion(arrays, keypoints_voxel, shift_voxels, axis)
        artefacts.add_gibbs_ringing(image.data, rng.uniform(0, 0.8))
    if rng.random() < 0.25:
        artefacts.add_interleave_motion(image.data, rng.uniform(0.7, 3.8) * scan.head_scale / image.voxel_mm, rng)
    return replace(scan, keypoints_mm=transform_points(image.lps_from_voxel, keypoints_voxel))


def degrade_scan(
    scan: LabelledImage, probabilities: AugmentationProbabilities, is_real: bool, rng: np.random.Generator
) -> LabelledImage:
    """Return a copy of `scan` with random degradations, bias-field corrected and ready to be cropped."""
    if is_real and rng.random() < probabilities.shrinking:
        scan = degradations.scale_scan(scan, rng.uniform(_MIN_HEAD_SCALE, 0.9) / scan.head_scale)
    if rng.random() < probabilities.t2_contrast:
        scan = _simulate_t2_contrast(scan, rng)
    if has_head := bool(find_present_keypoints(scan)[HEAD].all()):
        scan = _add_head_anomalies(scan, is_real, rng)
    if rng.random() < (0.2 if is_real else 0.05):
        scan = degradations.lengthen_echo_time(scan, rng.uniform(1.2, 2.2))
    image = Image(scan.image.data.copy(), scan.image.lps_from_voxel)
    brain_mm = scan.keypoints_mm[BRAIN] if has_head else image.centre_mm
    if rng.random() < probabilities.signal_void:
        image.data[:] *= draw_void_gain(image, brain_mm, scan.head_scale, rng)
    if rng.random() < probabilities.saturation_band:
        band_count = 1 + (rng.random() < 0.25)
        for _ in range(band_count):
            is_through_eye = has_head and rng.random() < 0.25
            point_mm = (
                scan.keypoints_mm[rng.choice(EYES)] if is_through_eye else rng.normal(brain_mm, 15 * scan.head_scale)
            )
            artefacts.draw_saturation_band(point_mm, rng).apply_attenuation(image)
    if (voxel_mm := _draw_resampled_voxel_mm(scan, probabilities, rng)) is not None:
        field_of_view_mm = image.voxel_mm * image.data.shape - voxel_mm
        centre_mm = image.centre_mm + rng.uniform(-0.4, 0.4, 3) * voxel_mm
        image = degradations.resample_to_protocol(image, voxel_mm, centre_mm, field_of_view_mm)
    if rng.random() < probabilities.slab:
        slab_mm = np.array([1e3, 1e3, rng.uniform(60, 130) * scan.head_scale**0.5])
        image = image.crop_around(rng.normal(brain_mm, 9 * scan.head_scale), slab_mm)
    scan = replace(scan, image=image)
    if has_head and rng.random() < probabilities.corrupted_slices:
        scan = degradations.corrupt_slices(scan, int(rng.integers(4)), int(rng.integers(3)), rng)
    if rng.random() < (0.4 if voxel_mm is None else 0.85):
        snr = np.exp(rng.uniform(np.log(5.5), np.log(35)))
        scan = degradations.add_noise_at_snr(scan, snr, rng)
    return replace(scan, image=preprocess_image(scan.image).image)


def _simulate_t2_contrast(scan: LabelledImage, rng: np.random.Generator) -> LabelledImage:
    """Darken the brain and the body, but not an irregular rim of fluid inside the skull, as a HASTE sequence does."""
    if not (scan.brain_mask and scan.body_mask):
        return scan
    inside_skull = scan.brain_mask.data
    depth = gaussian_filter(inside_skull, 5 * scan.head_scale / scan.image.voxel_mm)
    irregularity = gaussian_filter(rng.standard_normal(depth.shape, np.float32), 1.2)
    depth += rng.uniform(0.04, 0.12) * irregularity / irregularity.std()
    parenchyma = inside_skull * np.clip((depth - rng.uniform(0.6, 0.85)) / 0.1, 0, 1)
    rest_of_body = np.maximum(scan.body_mask.data - inside_skull, 0)
    gain = 1 - rng.uniform(0.2, 0.6) * parenchyma - rng.uniform(0, 0.5) * rest_of_body
    return replace(scan, image=Image(scan.image.data * gain, scan.image.lps_from_voxel))


def _add_head_anomalies(scan: LabelledImage, is_real: bool, rng: np.random.Generator) -> LabelledImage:
    for eye in EYES:
        if rng.random() < 0.07:
            scan = degradations.darken_eye(scan, eye)
    return degradations.enlarge_ventricles(scan, rng) if is_real and rng.random() < 0.12 else scan


def _draw_resampled_voxel_mm(
    scan: LabelledImage, probabilities: AugmentationProbabilities, rng: np.random.Generator
) -> np.ndarray | None:
    """Return the voxel size to resample `scan` to, or None to keep its own."""
    if rng.random() < probabilities.low_resolution:
        max_mm = min(VOXEL_RANGE_MM[1], _MAX_VOXEL_MM * scan.head_scale)
        in_plane_mm = min(6.0, max_mm) if rng.random() < 0.4 else rng.uniform(4, max_mm)
        slice_mm = in_plane_mm if rng.random() < 0.7 else rng.uniform(4, max_mm)
        return np.array([in_plane_mm, in_plane_mm, slice_mm])
    native_mm = scan.image.voxel_mm
    return np.maximum(native_mm, 3.0) if native_mm.min() < 2.9 and rng.random() < 0.7 else None
