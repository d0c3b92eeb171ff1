"""Renders the heatmap and vector-field targets of keypoint crops, and their loss weights, on the training device."""

from math import exp, pi

import torch
from torch import Tensor
from torch.nn import functional

from ...engines.networks.keypoint_network import GAUSSIAN_HEIGHT, NetworkConfig
from ...tracker.image.network_grid import GRID_MM
from ...tracker.keypoints.channels import FIELD_STRIDE, HEATMAP_SD_MM, KEYPOINT_CLASSES, VECTOR_FIELDS
from .annotations import CAPSULE_FIELDS, CAPSULE_RADII_MM, CropAnnotations

# The range of each class's distance from the brain. Outside it, even an unlabelled keypoint is known to be absent.
_DISTANCE_FROM_BRAIN_MM = {
    "ankle": (35, 330), "knee": (40, 280), "bladder": (85, 280), "elbow": (35, 190), "eye": (22, 75),
    "hip": (90, 290), "shoulder": (35, 140), "wrist": (30, 230), "brain": (0, torch.inf),
}  # fmt: skip
_PEAK_RADIUS_SDS = 3.9  # within this distance of a label, a heatmap has full weight
_BRAIN_CORE_RADIUS_MM = 22.0  # all that is known of the body mask in a scan that has none
_CAPSULE_EDGE_MM = 8.0  # the width of the ramp at a capsule's surface
_FULL_WEIGHT_RADIUS_MM = 16.0  # wider capsules are down-weighted by their cross-section
_BACKGROUND_FIELD_WEIGHT = 0.12


class TargetRenderer:
    """Renders the targets of a network of `config` for cubic crops of `crop_side` voxels, on `device`."""

    def __init__(self, crop_side: int, config: NetworkConfig, device: torch.device | str = "cpu") -> None:
        def compute_voxel_centres_mm(stride: int) -> Tensor:
            return GRID_MM * (torch.arange(0, crop_side, stride, device=device) + (stride - 1) / 2)

        self._heatmap_axis_mm = compute_voxel_centres_mm(config.stride)
        self._field_side = crop_side // FIELD_STRIDE
        self._field_points_mm = torch.cartesian_prod(*3 * [compute_voxel_centres_mm(FIELD_STRIDE)])
        distance_ranges_mm = [_DISTANCE_FROM_BRAIN_MM[name] for name in KEYPOINT_CLASSES]
        self._min_distance_mm, self._max_distance_mm = torch.tensor(distance_ranges_mm, device=device).T[
            ..., None, None, None
        ]
        self._capsule_radii_mm = torch.tensor(CAPSULE_RADII_MM, device=device)[:, None]
        capsule_fields = torch.tensor(CAPSULE_FIELDS, device=device)
        self._field_from_capsule = functional.one_hot(capsule_fields, len(VECTOR_FIELDS)).T.float()
        if config.output_type == "gaussians":
            self._sd_mm = GRID_MM * config.gaussian_sd
            self._peak_height = GAUSSIAN_HEIGHT
        else:  # each keypoint sums to 1, so that the mass of a predicted peak is a probability
            self._sd_mm = HEATMAP_SD_MM
            self._peak_height = (config.stride * GRID_MM / self._sd_mm) ** 3 / (2 * pi) ** 1.5

    def render_heatmaps(
        self, annotations: CropAnnotations, body_masks: Tensor | None = None, has_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return targets and loss weights, both (batch, heatmaps, i, j, k). The last heatmap is the body mask.

        `body_masks` is (batch, 1, i, j, k), and `has_mask` (batch,) is 1 for the crops whose mask is known.
        """
        offsets_mm = annotations.peaks_mm[..., None] - self._heatmap_axis_mm
        along_i, along_j, along_k = torch.exp(-offsets_mm.square() / (2 * self._sd_mm**2)).unbind(3)
        along_i = along_i * annotations.peak_masses[..., None]
        gaussians = torch.einsum("bcpij,bcpk->bcijk", along_i[..., None] * along_j[..., None, :], along_k)

        di, dj, dk = (annotations.brain_mm[:, None, :, None] - self._heatmap_axis_mm).square().unbind(2)
        from_brain_mm = (di[..., :, None, None] + dj[..., None, :, None] + dk[..., None, None, :]).sqrt()
        is_known = (from_brain_mm < self._min_distance_mm) | (from_brain_mm > self._max_distance_mm)
        class_weights = annotations.class_weights[..., None, None, None]
        is_known |= (gaussians > exp(-(_PEAK_RADIUS_SDS**2) / 2)) & (class_weights == 0)
        weights = torch.where(is_known, 1.0, class_weights)

        mask_targets = mask_weights = (from_brain_mm < _BRAIN_CORE_RADIUS_MM).float()
        if body_masks is not None and has_mask is not None:
            has_mask = has_mask.view(-1, 1, 1, 1, 1)
            mask_targets = torch.lerp(mask_targets, body_masks, has_mask)
            mask_weights = torch.maximum(mask_weights, has_mask)
        return torch.cat([self._peak_height * gaussians, mask_targets], 1), torch.cat([weights, mask_weights], 1)

    def render_fields(self, annotations: CropAnnotations) -> tuple[Tensor, Tensor]:
        """Return the targets (batch, fields, 3, i, j, k) and the loss weights (batch, fields, 1, i, j, k)."""
        is_labelled = annotations.capsule_directions.isfinite().all(2, keepdim=True)
        directions = annotations.capsule_directions.nan_to_num()
        starts_mm, ends_mm = annotations.capsule_ends_mm.nan_to_num()[:, :, :, None].unbind(2)
        spans_mm, offsets_mm = ends_mm - starts_mm, self._field_points_mm - starts_mm
        position_on_axis = ((offsets_mm * spans_mm).sum(3) / (spans_mm.square().sum(3) + 1e-6)).clamp(0, 1)
        distances_mm = (offsets_mm - position_on_axis[..., None] * spans_mm).norm(dim=3)
        coverage = (0.5 + (self._capsule_radii_mm - distances_mm) / _CAPSULE_EDGE_MM).clamp(0, 1) * is_labelled

        # The left and the right limb share a field, which holds their mean direction where they overlap.
        targets = torch.einsum("fc,bcdp->bfdp", self._field_from_capsule, directions[..., None] * coverage[:, :, None])
        targets = targets / (self._field_from_capsule @ coverage).clamp(min=1)[:, :, None]
        capsule_weights = (_FULL_WEIGHT_RADIUS_MM / self._capsule_radii_mm).square().clamp(max=1)
        is_complete = self._field_from_capsule @ (~is_labelled).float() == 0
        weights = self._field_from_capsule @ (coverage * capsule_weights) + _BACKGROUND_FIELD_WEIGHT * is_complete
        shape = 3 * (self._field_side,)
        return targets.unflatten(3, shape), weights[:, :, None].unflatten(3, shape)
