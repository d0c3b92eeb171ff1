"""Series of navigators with saturation bands: from one real scan with small known motions, or from repeated scans."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...proto import Volume
from ...proto.keypoints import BRAIN
from ...proto.transforms import compute_lps_from_head, normalize_vectors
from ...tracker.image.saturation_bands import SaturationBand
from ..simulation.exam import LabelledImage
from ..simulation.navigator import BAND_DEPTH, BAND_SD_MM, make_slice_band, simulate_navigator
from .conditions import BAND_OFFSET_SD_MM, FOV_OFFSET_SD_MM, convert_to_volume
from .head_motion import draw_head_motion, simulate_head_motion

_STACK_THICKNESS_MM = 70.0
"""Extent of a stack of slices through the brain, at 30 weeks."""


class LabelledVolume(NamedTuple):
    """A volume of a series with the ground-truth pose of its head."""

    volume: Volume
    lps_from_head: np.ndarray
    """(4, 4): the pose that the scan's labels define, after any simulated motion."""


def generate_moving_series(scan: LabelledImage, length: int, rng: np.random.Generator) -> Iterator[LabelledVolume]:
    """Yield `length` navigators of `scan`, each with an independent head motion of up to 15 degrees and 10 mm.

    The saturation band steps through an interleaved stack that is planned on the unmoved head.
    """
    lps_from_head = compute_lps_from_head(scan.keypoints_mm)
    normal = lps_from_head[:3, rng.integers(3)]
    slice_offsets_mm = draw_slice_offsets_mm(length, scan.head_scale, rng)
    centre_mm = rng.normal(scan.keypoints_mm[BRAIN], FOV_OFFSET_SD_MM)
    for index, offset_mm in enumerate(slice_offsets_mm):
        motion = draw_head_motion(lps_from_head, rng)
        band = SaturationBand(normal, normal @ lps_from_head[:3, 3] + offset_mm, BAND_DEPTH, BAND_SD_MM)
        moved_scan = replace(scan, image=simulate_head_motion(scan.image, lps_from_head, scan.head_scale, motion))
        navigator = simulate_navigator(moved_scan, centre_mm, [band], rng)
        yield LabelledVolume(convert_to_volume(navigator, index), motion @ lps_from_head)


def generate_rescan_series(scans: Sequence[LabelledImage], rng: np.random.Generator) -> Iterator[LabelledVolume]:
    """Yield one navigator of each of the real `scans`, centred near its head and with a random saturation band."""
    for index, scan in enumerate(scans):
        brain_mm = scan.keypoints_mm[BRAIN]
        normal = normalize_vectors(rng.standard_normal(3))
        band = make_slice_band(normal, rng.normal(brain_mm, BAND_OFFSET_SD_MM))
        navigator = simulate_navigator(scan, rng.normal(brain_mm, FOV_OFFSET_SD_MM), [band], rng)
        yield LabelledVolume(convert_to_volume(navigator, index), compute_lps_from_head(scan.keypoints_mm))


def draw_slice_offsets_mm(slice_count: int, head_scale: float, rng: np.random.Generator) -> np.ndarray:
    """Return the offsets (`slice_count`,) of slices that span the brain, in interleaved order from a random start."""
    offsets_mm = np.linspace(-0.5, 0.5, slice_count) * _STACK_THICKNESS_MM * head_scale
    return np.roll(np.r_[offsets_mm[::2], offsets_mm[1::2]], rng.integers(slice_count))
