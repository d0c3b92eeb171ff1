"""An endless stream of batches for the head network: crops around perturbed head poses, and crops without a head."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation
from scipy.special import ndtr, ndtri
from torch.utils.data import IterableDataset

from ...proto.keypoints import BRAIN, CONTRALATERAL_INDICES
from ...proto.transforms import compute_lps_from_head, make_affine, normalize_vectors, transform_points
from ...tracker.head import crop
from ...tracker.keypoints.channels import make_input_from_output
from ..simulation.exam import LabelledImage
from .augmentation import HEAD_AUGMENTATION, degrade_scan, find_present_keypoints
from .datasets import RealDataset, SyntheticDataset
from .recipes import Recipe
from .volume_pool import VolumePool, create_worker_rng

CROP_SHAPE = (crop.SIDE_VOXELS, crop.SIDE_VOXELS, crop.SIDE_VOXELS)
_NEGATIVE_FRACTION = 0.1  # of the crops in a batch
_REAL_NEGATIVE_FRACTION = 0.6
_MASK_SIDE = crop.SIDE_VOXELS // crop.MASK_STRIDE
_MASK_SHAPE = (_MASK_SIDE, _MASK_SIDE, _MASK_SIDE)
_MASK_VOXELS_IN_CROP = transform_points(
    make_input_from_output(crop.MASK_STRIDE), np.moveaxis(np.indices(_MASK_SHAPE), 0, -1)
)
# All lengths below are for a head scale of 1.
_MASK_MARGIN_MM = 4.5  # the mask includes the skull and scalp, as masks drawn for slice-to-volume reconstruction do
# A real scan has no brain mask, but its brain contains the inner ellipsoid and lies within the outer one.
_INNER_RADII_MM = np.array([26.0, 33.0, 19.0])
_OUTER_RADII_MM = np.array([47.0, 58.0, 52.0])
_MIN_NEGATIVE_DISTANCE_MM = 45.0  # from the brain centre to the centre of a crop without a head


class HeadSample(NamedTuple):
    """One crop and its targets."""

    image: np.ndarray
    pose: np.ndarray
    """The network's output channels up to `crop.LOG_SCALE`."""
    is_head: np.ndarray
    mask: np.ndarray
    mask_weights: np.ndarray


class _HeadPools:
    """The pools of one dataset: degraded head regions, and whole volumes for crops without a head."""

    def __init__(self, dataset: SyntheticDataset | RealDataset) -> None:
        self._is_real = isinstance(dataset, RealDataset)
        self._undegraded_heads = VolumePool(dataset.generate_head, samples_per_volume=6, capacity=128)
        self.heads = VolumePool(self._degrade_head, samples_per_volume=3, capacity=192)
        self.volumes = VolumePool(dataset.generate_volume, samples_per_volume=50, capacity=24)

    def _degrade_head(self, rng: np.random.Generator) -> LabelledImage:
        return degrade_scan(self._undegraded_heads.sample_volume(rng), HEAD_AUGMENTATION, self._is_real, rng)


class HeadCrops(IterableDataset):
    """Yields batches of `HeadSample`. With `is_mask_only`, every crop is nearly aligned with a head."""

    def __init__(
        self, synthetic: SyntheticDataset, real: RealDataset | None, recipe: Recipe, seed: int, is_mask_only: bool
    ) -> None:
        self._synthetic_pools = _HeadPools(synthetic)
        self._real_pools = _HeadPools(real) if real and real.has_head_labels else self._synthetic_pools
        self._recipe = recipe
        self._seed = seed
        self._is_mask_only = is_mask_only

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        rng = create_worker_rng(self._seed)
        batch_size = self._recipe.head_batch_size
        negative_count = 0 if self._is_mask_only else round(_NEGATIVE_FRACTION * batch_size)
        draw_perturbation = _draw_small_perturbation if self._is_mask_only else _draw_perturbation
        while True:
            samples = []
            for _ in range(batch_size - negative_count):
                scan = self._select_pools(self._recipe.real_fraction, rng).heads.sample_volume(rng)
                samples.append(_extract_head_sample(scan, *draw_perturbation(rng), rng))
            for _ in range(negative_count):
                volume = self._select_pools(_REAL_NEGATIVE_FRACTION, rng).volumes.sample_volume(rng)
                samples.append(_extract_negative_sample(volume.scan, rng))
            yield [torch.from_numpy(np.stack(arrays).astype(np.float32)) for arrays in zip(*samples, strict=True)]

    def _select_pools(self, real_fraction: float, rng: np.random.Generator) -> _HeadPools:
        return self._real_pools if rng.random() < real_fraction else self._synthetic_pools


def _extract_head_sample(
    scan: LabelledImage, head_from_initial: np.ndarray, scale_ratio: float, rng: np.random.Generator
) -> HeadSample:
    """Return the randomly mirrored and stretched crop around an initial pose that `_draw_perturbation` describes."""
    stretch = np.diag(np.r_[rng.choice([-1, 1]), 1, 1, 1] * np.exp(np.r_[rng.normal(0, 0.04, 3), 0]))
    head_from_initial = make_affine(head_from_initial[:3, :3], scan.head_scale * head_from_initial[:3, 3])
    lps_from_initial = compute_lps_from_head(scan.keypoints_mm) @ stretch @ head_from_initial
    lps_from_crop = crop.compute_lps_from_crop(lps_from_initial, scan.head_scale / scale_ratio)
    keypoints_voxel = transform_points(np.linalg.inv(lps_from_crop), scan.keypoints_mm)
    if np.linalg.det(lps_from_crop) < 0:
        keypoints_voxel = keypoints_voxel[CONTRALATERAL_INDICES]
    crop_from_head = compute_lps_from_head(keypoints_voxel)
    offset = (crop_from_head[:3, 3] - (crop.SIDE_VOXELS - 1) / 2) / crop.FEATURE_STRIDE
    pose = np.r_[crop_from_head[:3, :3].ravel(), offset, np.log(scale_ratio)]
    if scan.brain_mask:
        mask = _create_mask_target(scan.brain_mask.resample_to_grid(lps_from_crop, CROP_SHAPE).data)
        mask_weights = np.ones_like(mask)
    else:
        in_head_mm = transform_points(np.linalg.inv(crop_from_head), _MASK_VOXELS_IN_CROP) * crop.VOXEL_MM / scale_ratio
        mask = np.square(in_head_mm / _INNER_RADII_MM).sum(-1) < 1
        mask_weights = mask | (np.square(in_head_mm / _OUTER_RADII_MM).sum(-1) > 1)
    image = scan.image.resample_to_grid(lps_from_crop, CROP_SHAPE).data[None]
    return HeadSample(image, pose, np.ones(()), mask, mask_weights)


def _create_mask_target(inside_skull: np.ndarray) -> np.ndarray:
    """Return the crop's mask `inside_skull`, dilated by `_MASK_MARGIN_MM` and downsampled to the mask output."""
    # After a Gaussian blur of one voxel, the probit of the mask is the signed distance from its surface in voxels.
    depth_voxels = ndtri(np.clip(gaussian_filter(inside_skull, 1.0), 1e-6, 1 - 1e-6))
    dilated = ndtr(depth_voxels + _MASK_MARGIN_MM / crop.VOXEL_MM)
    return dilated.reshape(3 * (_MASK_SIDE, crop.MASK_STRIDE)).mean((1, 3, 5))


def _extract_negative_sample(scan: LabelledImage, rng: np.random.Generator) -> HeadSample:
    """Return a crop without a head, often on a bright structure or the fetal trunk, where false positives occur."""
    image = scan.image
    voxels = (rng.uniform(0.1, 0.9, (rng.choice([2, 30]), 3)) * image.data.shape).astype(int)
    brightest_first = np.argsort(-image.data[tuple(voxels.T)])
    candidates_mm = transform_points(image.lps_from_voxel, voxels[brightest_first])
    if rng.random() < 0.3:
        keypoints_mm = rng.permutation(scan.keypoints_mm[find_present_keypoints(scan)])
        candidates_mm = np.vstack([rng.normal(keypoints_mm, 15), candidates_mm])
    from_brain_mm = np.linalg.norm(candidates_mm - scan.keypoints_mm[BRAIN], axis=1)
    candidates_mm = candidates_mm[from_brain_mm > _MIN_NEGATIVE_DISTANCE_MM * scan.head_scale]
    centre_mm = candidates_mm[0] if len(candidates_mm) else image.centre_mm + 1e3
    lps_from_initial = make_affine(Rotation.random(rng=rng).as_matrix(), centre_mm)
    lps_from_crop = crop.compute_lps_from_crop(lps_from_initial, rng.uniform(0.55, 1.25))
    data = image.resample_to_grid(lps_from_crop, CROP_SHAPE).data[None]
    empty_mask = np.zeros(_MASK_SHAPE)
    return HeadSample(data, np.zeros(crop.LOG_SCALE + 1), np.zeros(()), empty_mask, empty_mask)


def _draw_perturbation(rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Return an initial pose in the true head's frame, and the true head scale over the initial one.

    A third of the orientations are uniformly random, so that the network cannot learn to confirm its initial pose.
    """
    selector = rng.random()
    if selector < 0.33:
        rotation = Rotation.random(rng=rng)
        translation_sd_mm, log_scale_sd = 6.5, 0.19
    else:
        angle_deg = rng.uniform(0, 30 if selector < 0.72 else 75)
        rotation = Rotation.from_rotvec(angle_deg * normalize_vectors(rng.standard_normal(3)), degrees=True)
        translation_sd_mm, log_scale_sd = (3.5, 0.08) if rng.random() < 0.6 else (6.5, 0.17)
    return make_affine(rotation.as_matrix(), rng.normal(0, translation_sd_mm, 3)), rng.lognormal(0, log_scale_sd)


def _draw_small_perturbation(rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Return a perturbation as `_draw_perturbation` does, of the size of a valid head pose's error."""
    rotation = Rotation.from_rotvec(rng.normal(0, 6, 3), degrees=True)
    return make_affine(rotation.as_matrix(), rng.normal(0, 2.5, 3)), rng.lognormal(0, 0.07)
