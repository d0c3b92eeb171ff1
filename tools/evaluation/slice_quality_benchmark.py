"""The slice-quality benchmark: real HASTE stacks, in which motion during single slices is simulated."""

from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import product
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
from scipy.ndimage import distance_transform_edt, uniform_filter1d

from ...proto import Refused, Volume
from ...proto.transforms import LPS_FROM_RAS, make_affine, transform_points
from ...tracker import Tracker
from ...tracker.image.image import Image
from ...tracker.slices.slice_quality import SliceQualityScorer
from ..simulation.virtual_scanner.slice_motion import SliceMotion, simulate_slice_motion
from .scores import Metrics

# The stacks are binned to about this pixel size for the head tracker, which does not accept their own.
_TRACKING_PIXEL_MM = 2.25
# The side of the square around the brain to which the slices are cropped.
_CROP_SIDE_MM = 150.0
# The scalp and the skull, which move with the brain mask.
_HEAD_MARGIN_MM = 6.0
# One slice in this many is corrupted, so corrupted slices also enter the baseline.
_CORRUPTION_PERIOD = 3
_SMEAR_MM = 6.0


class HasteStack(NamedTuple):
    """A real stack around the brain, with the head pose that the tracker measured."""

    data: np.ndarray
    brain_mask: np.ndarray
    head_from_voxel: np.ndarray
    head_scale: float

    @property
    def voxel_mm(self) -> np.ndarray:
        """The (3,) voxel size."""
        return np.linalg.norm(self.head_from_voxel[:3, :3], axis=0)


type Corruption = Callable[[HasteStack, int, np.random.Generator], np.ndarray]
"""Returns a corrupted copy of the slice with the given index."""


def _create_motion_corruption(in_plane_mm: float = 0, through_plane_mm: float = 0, tilt_deg: float = 0) -> Corruption:
    """Return a corruption by the `SliceMotion` of these magnitudes, in a random in-plane direction."""

    def corrupt_slice(stack: HasteStack, index: int, rng: np.random.Generator) -> np.ndarray:
        angle_rad = rng.uniform(0, 2 * np.pi)
        x, y = np.cos(angle_rad), np.sin(angle_rad)
        motion = SliceMotion((x * in_plane_mm, y * in_plane_mm), 0, through_plane_mm, (x * tilt_deg, y * tilt_deg))
        head_mask = distance_transform_edt(~stack.brain_mask[:, :, index], stack.voxel_mm[:2]) <= _HEAD_MARGIN_MM
        phase_axis = int(rng.integers(2))
        return simulate_slice_motion(stack.data[:, :, index], head_mask, stack.voxel_mm, motion, rng, phase_axis)

    return corrupt_slice


def _smear_slice(stack: HasteStack, index: int, rng: np.random.Generator) -> np.ndarray:
    axis = int(rng.integers(2))
    return uniform_filter1d(stack.data[:, :, index], round(_SMEAR_MM / stack.voxel_mm[axis]), axis)


CORRUPTIONS: dict[str, Corruption] = {
    "through_plane_3_mm": _create_motion_corruption(through_plane_mm=3),
    "through_plane_6_mm": _create_motion_corruption(through_plane_mm=6),
    "through_plane_10_mm": _create_motion_corruption(through_plane_mm=10),
    "through_plane_5_mm_tilt_15_deg": _create_motion_corruption(through_plane_mm=5, tilt_deg=15),
    "in_plane_8_mm": _create_motion_corruption(in_plane_mm=8),
    "smear_6_mm": _smear_slice,
}
"""The benchmark's rows. Each motion is the total over the echo train."""


def read_haste_stacks(directory: Path, tracker: Tracker) -> list[HasteStack]:
    """Read each NAME_T2w.nii.gz in `directory` with its NAME_mask.nii.gz, and locate its head with `tracker`."""
    stacks = []
    for path in sorted(directory.glob("*_T2w.nii.gz")):
        file = nibabel.Nifti1Image.from_filename(path)
        image = Image(file.get_fdata(dtype=np.float32), LPS_FROM_RAS @ file.affine)
        mask_file = nibabel.Nifti1Image.from_filename(path.with_name(path.name.replace("_T2w.", "_mask.")))
        mask = Image(mask_file.get_fdata(dtype=np.float32), image.lps_from_voxel)
        head = tracker.prescribe(_bin_pixels(image, path.name)).head
        if not head.is_valid:
            raise Refused(f"{path} has no valid head: {head.part.reason}")
        centre_mm = transform_points(image.lps_from_voxel, np.argwhere(mask.data).mean(0))
        extent_mm = np.array([_CROP_SIDE_MM, _CROP_SIDE_MM, 2 * image.voxel_mm[2] * image.data.shape[2]])
        image, mask = image.crop_around(centre_mm, extent_mm), mask.crop_around(centre_mm, extent_mm)
        head_from_voxel = np.linalg.solve(head.lps_from_head, image.lps_from_voxel)
        stacks.append(HasteStack(image.data, mask.data > 0, head_from_voxel, head.head_scale))
    if not stacks:
        raise Refused(f"{directory} has no file named NAME_T2w.nii.gz")
    return stacks


def run_slice_quality_benchmark(stacks: list[HasteStack], names: Collection[str] = CORRUPTIONS) -> dict[str, Metrics]:
    """Return, for each of the `CORRUPTIONS` in `names`, the shares of corrupted and intact slices that are rejected.

    Each of `stacks` is scored in interleaved order several times, so that each slice is corrupted once. Only slices
    with enough brain to be scored are counted.
    """
    rng = np.random.default_rng(0)
    results = {}
    for name in names:
        rejections: defaultdict[bool, list[bool]] = defaultdict(list)
        for stack, phase in product(stacks, range(_CORRUPTION_PERIOD)):
            scorer = SliceQualityScorer()
            slice_count = stack.data.shape[2]
            for position, index in enumerate([*range(0, slice_count, 2), *range(1, slice_count, 2)]):
                is_corrupted = bool(position % _CORRUPTION_PERIOD == phase and stack.brain_mask[:, :, index].any())
                pixels = CORRUPTIONS[name](stack, index, rng) if is_corrupted else stack.data[:, :, index]
                head_from_pixel = stack.head_from_voxel @ make_affine(np.eye(3), np.array([0, 0, index]))
                quality = scorer.score_slice(pixels, head_from_pixel, stack.head_scale)
                if quality.score is not None:
                    rejections[is_corrupted].append(quality.cause is not None)
        results[name] = {
            "slices": len(rejections[True]),
            "corrupted_rejected": float(np.mean(rejections[True])),
            "intact_rejected": float(np.mean(rejections[False])),
        }
    return results


def _bin_pixels(image: Image, series: str) -> Volume:
    """Return `image` as the first volume of `series`, with its pixels averaged to about `_TRACKING_PIXEL_MM`."""
    factor = max(round(_TRACKING_PIXEL_MM / image.voxel_mm[0]), 1)
    width, height = np.array(image.data.shape[:2]) // factor
    data = image.data[: factor * width, : factor * height].reshape(width, factor, height, factor, -1).mean((1, 3))
    factors = np.array([factor, factor, 1])
    return Volume(series, 0, data, image.lps_from_voxel @ make_affine(np.diag(factors), (factors - 1) / 2))
