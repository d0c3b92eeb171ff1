"""The input grid of the keypoint network: right-handed, with isotropic voxels of 3 mm divided by a scale factor.

A head scale is the size of a head relative to the median head at 30 weeks.
"""

from collections.abc import Sequence

import numpy as np

from ...engines import MAX_INPUT_SIDE
from ...proto.transforms import build_orthonormal_basis, make_affine, transform_points
from .image import Image

GRID_MM = 3.0  # voxel side at a scale factor of 1
GRID_MULTIPLE = 8  # every input side is a multiple of this, because the network downsamples by 2 three times
_MAX_MARGIN_LOSS_FRACTION = 0.6  # a crop may lose this fraction of one margin to keep its previous shape
_MAX_VOXEL_COUNT_RATIO = 1.15  # a reused crop shape may have this multiple of the required voxel count
_MIN_UNSCALED_HEAD_SCALE = 0.86  # smaller heads are upsampled
_TARGET_HEAD_SCALE = 0.95  # the apparent head scale after upsampling
_MAX_UPSAMPLED_SIDE_VOXELS = 200
# The axes that each reflection reverses. Reflections keep the input shape, unlike the other symmetries of a cube.
_REFLECTIONS = np.array([[0, 0, 0], [1, 1, 1], [0, 1, 1], [1, 0, 0], [0, 1, 0], [1, 0, 1], [0, 0, 1], [1, 1, 0]])


def compute_scale_factor(head_scale: float) -> float:
    """Return the upsampling factor that brings `head_scale` into the range where the network is accurate.

    The factor is exactly 1 for all but small heads, so that a 3 mm scan is not interpolated.
    """
    return 1.0 if head_scale >= _MIN_UNSCALED_HEAD_SCALE else _TARGET_HEAD_SCALE / head_scale


def compute_max_scale_factor(image: Image) -> float:
    """Return the largest scale factor, at least 1, at which the field of view of `image` fits the network input."""
    _, grid_shape = _compute_full_fov_grid(image, 1.0)
    return max(_MAX_UPSAMPLED_SIDE_VOXELS / grid_shape.max(), 1.0)


def resample_network_input(normalized_image: Image, scale_factor: float = 1.0) -> Image:
    """Resample the full field of view of `normalized_image` to the network grid at `scale_factor`."""
    lps_from_grid, grid_shape = _compute_full_fov_grid(normalized_image, scale_factor)
    return normalized_image.resample_to_grid(lps_from_grid, _convert_to_shape(grid_shape))


def crop_network_input(
    normalized_image: Image,
    points_mm: np.ndarray,
    margin_mm: float,
    previous_shape: tuple[int, ...],
    scale_factor: float = 1.0,
    planned_sides: Sequence[int] = (),
) -> Image:
    """Resample the bounding box of the (n, 3) LPS `points_mm`, plus `margin_mm` on each side, to the network grid.

    The crop keeps `previous_shape` if that is close to the required shape, because the first inference at a new
    input shape is slow. If `planned_sides` is not empty, the crop is instead the smallest cube with one of those sides
    that is large enough, or else the full field of view.
    """
    lps_from_grid, grid_shape = _compute_full_fov_grid(normalized_image, scale_factor)
    points_voxels = transform_points(np.linalg.inv(lps_from_grid), points_mm)
    margin_voxels = margin_mm * scale_factor / GRID_MM
    lower = np.clip(points_voxels.min(0) - margin_voxels, 0, grid_shape)
    upper = np.clip(points_voxels.max(0) + margin_voxels, 0, grid_shape)
    crop_shape = np.maximum(_round_up_to_multiple(upper - lower), GRID_MULTIPLE)

    is_previous_large_enough = np.all(upper - lower - _MAX_MARGIN_LOSS_FRACTION * margin_voxels <= previous_shape)
    if planned_sides:
        side = min((side for side in planned_sides if side >= crop_shape.max()), default=None)
        crop_shape = np.full(3, side) if side else grid_shape
    elif is_previous_large_enough and np.prod(previous_shape) <= _MAX_VOXEL_COUNT_RATIO * crop_shape.prod():
        crop_shape = np.minimum(previous_shape, grid_shape)

    corner = np.clip(np.round((lower + upper - crop_shape) / 2), 0, np.maximum(grid_shape - crop_shape, 0))
    lps_from_crop = lps_from_grid @ make_affine(np.eye(3), corner)
    return normalized_image.resample_to_grid(lps_from_crop, _convert_to_shape(crop_shape))


def reflect_network_input(network_input: Image, reflection_index: int) -> Image:
    """Return `network_input` with its array reversed along some axes. The anatomy keeps its LPS coordinates.

    Consecutive values of `reflection_index` cycle through the 8 reflections, and 0 reverses no axis.
    """
    is_reversed = _REFLECTIONS[reflection_index % len(_REFLECTIONS)]
    if not is_reversed.any():
        return network_input
    data = np.ascontiguousarray(np.flip(network_input.data, tuple(np.flatnonzero(is_reversed))))
    original_from_reflected = make_affine(np.diag(1 - 2 * is_reversed), is_reversed * (np.array(data.shape) - 1))
    return Image(data, network_input.lps_from_voxel @ original_from_reflected)


def _compute_full_fov_grid(image: Image, scale_factor: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the (4, 4) `lps_from_grid` and the (3,) shape of the grid that covers `image`.

    The grid is aligned with the acquisition axes, so an oblique scan is neither blurred nor padded.
    """
    voxel_axes = image.lps_from_voxel[:3, :3]
    grid_axes = GRID_MM / scale_factor * build_orthonormal_basis(voxel_axes[:, 2], voxel_axes[:, 0])
    extent_voxels = np.abs(np.linalg.solve(grid_axes, voxel_axes)) @ image.data.shape
    # The upper limit removes only the outer corners of a large, sheared volume.
    shape = np.clip(np.round(extent_voxels), 1, MAX_INPUT_SIDE)
    origin_mm = image.centre_mm - grid_axes @ (shape - 1) / 2
    return make_affine(grid_axes, origin_mm), _round_up_to_multiple(shape)


def _convert_to_shape(sides: np.ndarray) -> tuple[int, int, int]:
    return int(sides[0]), int(sides[1]), int(sides[2])


def _round_up_to_multiple(sides: np.ndarray) -> np.ndarray:
    return np.ceil(sides / GRID_MULTIPLE) * GRID_MULTIPLE
