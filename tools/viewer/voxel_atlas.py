"""Encoding of a volume as a texture atlas: one WebP image of tiled slices, from which planes.js resamples any plane."""

from base64 import b64encode
from io import BytesIO
from math import ceil, sqrt
from typing import Any

import numpy as np
import PIL.Image

from ...proto import Volume
from ...proto.transforms import transform_points
from ...tracker.image.bias_field import correct_bias_field
from ...tracker.image.image import Image
from ...tracker.keypoints.channels import make_input_from_output
from .overlay import DISPLAY_WINDOW

_CROP_MARGIN_MM = 45.0
_WEBP_QUALITY = 60  # from 0 to 100
_WEBP_EFFORT = 1  # from 0 (fastest) to 6 (smallest)


def encode_voxel_atlas(volume: Volume, enclosed_points_mm: np.ndarray | None, is_downsampled: bool) -> dict[str, Any]:
    """Return the bias-field corrected `volume` as a base64 WebP atlas, with its shape and its (3, 4) `voxelFromLps`.

    Crop it to the (points, 3) LPS `enclosed_points_mm` plus a margin, unless that is None. If `is_downsampled` is true,
    halve the resolution along each axis.
    """
    image = correct_bias_field(Image(volume.data, volume.lps_from_voxel))
    if enclosed_points_mm is not None:
        voxel_coordinates = transform_points(np.linalg.inv(image.lps_from_voxel), enclosed_points_mm)
        centre_mm = transform_points(image.lps_from_voxel, (voxel_coordinates.min(0) + voxel_coordinates.max(0)) / 2)
        size_mm = np.ptp(voxel_coordinates, axis=0) * image.voxel_mm + 2 * _CROP_MARGIN_MM
        image = image.crop_around(centre_mm, size_mm)
    if is_downsampled:
        size_i, size_j, size_k = ((size + 1) // 2 for size in image.data.shape)
        image = image.resample_to_grid(image.lps_from_voxel @ make_input_from_output(2), (size_i, size_j, size_k))

    black, white = DISPLAY_WINDOW
    grey_levels = np.clip((image.data - black) * (255 / (white - black)), 0, 255).astype(np.uint8)
    webp = BytesIO()
    PIL.Image.fromarray(_tile_slices(grey_levels)).save(webp, "webp", quality=_WEBP_QUALITY, method=_WEBP_EFFORT)
    return {
        "webp": b64encode(webp.getvalue()).decode(),
        "shape": grey_levels.shape,
        "voxelFromLps": np.linalg.inv(image.lps_from_voxel)[:3].round(6).tolist(),
    }


def _tile_slices(voxels: np.ndarray) -> np.ndarray:
    """Arrange the slices `voxels[i]` row by row in a roughly square 2D mosaic, padded with zeros."""
    tile_count, tile_height, tile_width = voxels.shape
    tiles_per_row = ceil(sqrt(tile_count))
    padded = np.pad(voxels, ((0, -tile_count % tiles_per_row), (0, 0), (0, 0)))
    tiles = padded.reshape(-1, tiles_per_row, tile_height, tile_width)
    return tiles.swapaxes(1, 2).reshape(-1, tiles_per_row * tile_width)
