"""An endless stream of batches of crops for the keypoint networks."""

from collections.abc import Iterator
from math import sqrt

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.utils.data import IterableDataset

from ...proto.keypoints import BRAIN, CONTRALATERAL_INDICES
from ...proto.transforms import make_affine, transform_points
from ...tracker.image.network_grid import GRID_MM, compute_scale_factor
from ...tracker.keypoints.channels import make_input_from_output
from .annotations import annotate_crop
from .augmentation import find_present_keypoints
from .compositing import composite_background
from .datasets import RealDataset, SyntheticDataset, TrainingVolume
from .recipes import Recipe
from .volume_pool import VolumePool, create_worker_rng

_CROPS_PER_VOLUME = 16  # at the default crop side and without replay
_CUBE_ROTATIONS = Rotation.create_group("O").as_matrix().round()


class KeypointCrops(IterableDataset):
    """Yields [images, body_masks, has_mask, is_real, *CropAnnotations], with masks at `heatmap_stride`."""

    def __init__(
        self, synthetic: SyntheticDataset, real: RealDataset | None, recipe: Recipe, heatmap_stride: int, seed: int
    ) -> None:
        # Replay already reuses each crop, so a volume then yields fewer of them.
        crops_per_volume = _CROPS_PER_VOLUME * Recipe.crop_side / recipe.crop_side / sqrt(recipe.repeats)
        self._synthetic_pool = VolumePool(synthetic.generate_volume, crops_per_volume)
        # Real scans are larger, and so slower to augment, and they also serve as backgrounds.
        self._real_pool = real and VolumePool(real.generate_volume, 4 * crops_per_volume)
        self._recipe = recipe
        self._heatmap_stride = heatmap_stride
        self._seed = seed

    def __iter__(self) -> Iterator[list[Tensor]]:
        rng = create_worker_rng(self._seed)
        recipe = self._recipe
        while True:
            side = int(rng.choice(recipe.list_crop_sides()))
            crop_count = max(round(recipe.batch_size * (recipe.crop_side / side) ** 3), 2)
            real_count = int(crop_count * recipe.real_fraction + rng.random())
            samples = []
            for index in range(crop_count):
                pool = self._real_pool if self._real_pool and index < real_count else self._synthetic_pool
                samples.append(self._extract_sample(pool.sample_volume(rng), side, rng))
            yield [torch.cat(tensors) for tensors in zip(*samples, strict=True)]

    def _extract_sample(self, volume: TrainingVolume, side: int, rng: np.random.Generator) -> list[Tensor]:
        """Return a batch of one random crop of `volume`."""
        scan = volume.scan
        lps_from_crop = _draw_lps_from_crop(volume, side, rng)
        crop = scan.image.resample_to_grid(lps_from_crop, (side, side, side)).data
        crop_mm_from_lps = np.diag([GRID_MM, GRID_MM, GRID_MM, 1]) @ np.linalg.inv(lps_from_crop)
        keypoints_mm = transform_points(crop_mm_from_lps, scan.keypoints_mm)
        if np.linalg.det(lps_from_crop) < 0:
            keypoints_mm = keypoints_mm[CONTRALATERAL_INDICES]
        if soft_peaks := volume.soft_peaks:
            soft_peaks = soft_peaks._replace(positions_mm=transform_points(crop_mm_from_lps, soft_peaks.positions_mm))

        mask_side = side // self._heatmap_stride
        mask_shape = mask_side, mask_side, mask_side
        body_mask = np.zeros(mask_shape, np.float32)
        if scan.body_mask:
            lps_from_mask = lps_from_crop @ make_input_from_output(self._heatmap_stride)
            body_mask = scan.body_mask.resample_to_grid(lps_from_mask, mask_shape).data
            # A teacher's mask may miss a limb that it did not label, which compositing would then erase.
            is_mask_complete = np.isfinite(keypoints_mm).all()
            if self._real_pool and is_mask_complete and rng.random() < self._recipe.compositing_probability:
                crop = composite_background(crop, body_mask, self._real_pool.sample_volume(rng).scan, rng)
        arrays = crop[None, None], body_mask[None, None], [scan.body_mask is not None], [volume.is_real]
        tensors = [torch.as_tensor(array, dtype=torch.float32) for array in arrays]
        return [*tensors, *annotate_crop(keypoints_mm, soft_peaks)]


def _draw_lps_from_crop(volume: TrainingVolume, side: int, rng: np.random.Generator) -> np.ndarray:
    """Return the affine of a randomly placed, rotated, scaled and mirrored crop of `side` voxels."""
    image = volume.scan.image
    # Tracking rescales a small fetus, but the first detection does not know its size yet.
    voxel_mm = GRID_MM / (compute_scale_factor(volume.scan.head_scale) if rng.random() < 0.65 else 1)
    centre_mm = _draw_crop_centre_mm(volume, side, voxel_mm, rng)
    mirror_sign = rng.choice([-1, 1])
    if rng.random() < (0.25 if volume.is_real else 0.65):
        # Aligned with the acquired voxels, as in tracking, where no interpolation blurs them.
        scan_axes = image.lps_from_voxel[:3, :3] / image.voxel_mm
        axes_mm = mirror_sign * voxel_mm * scan_axes @ rng.choice(_CUBE_ROTATIONS)
        corner_voxel = transform_points(np.linalg.inv(image.lps_from_voxel), centre_mm - axes_mm.sum(1) * side / 2)
        return make_affine(axes_mm, transform_points(image.lps_from_voxel, corner_voxel.round()))
    log_scales = rng.normal(0, 0.035, 3) + (rng.uniform(-0.17, 0.17) if volume.is_real else 0)
    axes_mm = mirror_sign * voxel_mm * Rotation.random(rng=rng).as_matrix() * np.exp(log_scales)
    return make_affine(axes_mm, centre_mm - axes_mm.sum(1) * side / 2)


def _draw_crop_centre_mm(volume: TrainingVolume, side: int, voxel_mm: float, rng: np.random.Generator) -> np.ndarray:
    """Return a point near a keypoint or, for negative examples, anywhere in the image."""
    scan = volume.scan
    present = np.flatnonzero(find_present_keypoints(scan))
    # A crop that is too small for the whole body stays on its keypoint, and more such crops must show the mother.
    background_probability = 0.25 if volume.is_real else np.interp(side, (32, 64), (0.15, 0.06))
    centroid_weight = np.interp(side, (32, 64), (0, 0.4))
    if rng.random() < background_probability or not len(present):
        return transform_points(scan.image.lps_from_voxel, rng.uniform(0.15, 0.85, 3) * scan.image.data.shape)
    keypoint = BRAIN if BRAIN in present and rng.random() < 0.15 else rng.choice(present)
    keypoint_mm = scan.keypoints_mm[keypoint]
    centre_mm = keypoint_mm + centroid_weight * (scan.keypoints_mm[present].mean(0) - keypoint_mm)
    return centre_mm + rng.normal(0, 26 if volume.is_real else 18, 3) * voxel_mm / GRID_MM
