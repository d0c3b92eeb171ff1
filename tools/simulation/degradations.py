"""Degradations of a labelled image, real or simulated. Each returns a new object, with consistent labels."""

from dataclasses import replace

import numpy as np

from ...proto.keypoints import BRAIN
from ...proto.transforms import compute_lps_from_head, make_affine, transform_points
from ...tracker.image.image import Image
from . import artefacts
from .exam import LabelledImage
from .shapes import ShapeList, Tissue

_ORBIT_RADIUS_MM = 10.0
"""Radius of an eye with its orbit, at 30 weeks."""
_BRAIN_CORE_HALF_WIDTH_MM = 22.0
"""Half the side of the central cube in which the brain's signal is measured, at 30 weeks."""
_BRAIN_RADIUS_MM = 35.0
"""Slices within this distance of the brain's centre may be corrupted, at 30 weeks."""
_SPIKE_AMPLITUDE_RANGE = 0.3, 0.8
"""Amplitude of spike stripes, relative to the brain's signal."""
_MIN_SUBSAMPLE_MM = 2.0
"""`downsample_to_grid` does not sample its source more finely than about this spacing."""


def transform_scan(scan: LabelledImage, new_from_old: np.ndarray) -> LabelledImage:
    """Apply the affine `new_from_old` (4, 4) to the geometry and the labels of `scan`, without interpolation."""

    def transform_image(image: Image) -> Image:
        return Image(image.data, new_from_old @ image.lps_from_voxel)

    return LabelledImage(
        transform_image(scan.image),
        transform_points(new_from_old, scan.keypoints_mm),
        scan.head_scale * abs(np.linalg.det(new_from_old)) ** (1 / 3),
        scan.body_mask and transform_image(scan.body_mask),
        scan.brain_mask and transform_image(scan.brain_mask),
    )


def scale_scan(scan: LabelledImage, factor: float) -> LabelledImage:
    """Scale `scan` isotropically by `factor` about the LPS origin."""
    return transform_scan(scan, make_affine(factor * np.eye(3), np.zeros(3)))


def downsample_to_grid(image: Image, lps_from_grid: np.ndarray, shape: np.ndarray) -> Image:
    """Resample `image` on the grid `lps_from_grid` (4, 4) of `shape` (3,), averaging subsamples within each voxel."""
    voxel_mm = np.linalg.norm(lps_from_grid[:3, :3], axis=0)
    subsample_mm = max(image.voxel_mm.min(), _MIN_SUBSAMPLE_MM)
    subsample_counts = np.ceil(voxel_mm / subsample_mm - 0.2).astype(int).clip(1)
    grid_from_subsample = make_affine(np.diag(1 / subsample_counts), (1 / subsample_counts - 1) / 2)
    ni, nj, nk = (shape * subsample_counts).tolist()
    subsamples = image.resample_to_grid(lps_from_grid @ grid_from_subsample, (ni, nj, nk)).data
    count_i, count_j, count_k = subsample_counts
    blocks = subsamples.reshape(shape[0], count_i, shape[1], count_j, shape[2], count_k)
    return Image(np.einsum("iajbkc->ijk", blocks) / np.float32(subsample_counts.prod()), lps_from_grid)


def resample_to_protocol(image: Image, voxel_mm: np.ndarray, centre_mm: np.ndarray, fov_mm: np.ndarray) -> Image:
    """Average `image` into voxels of `voxel_mm` along its own axes, in a field of view `fov_mm` about `centre_mm`.

    All three arrays have shape (3,).
    """
    voxel_axes = image.lps_from_voxel[:3, :3] / image.voxel_mm * voxel_mm
    shape = np.maximum(np.round(fov_mm / voxel_mm).astype(int), 1)
    return downsample_to_grid(image, make_affine(voxel_axes, centre_mm - voxel_axes @ (shape - 1) / 2), shape)


def measure_brain_signal(scan: LabelledImage) -> float:
    """Return the mean signal in the centre of the brain of `scan`, or of the entire image if it shows no brain."""
    brain_mm = scan.keypoints_mm[BRAIN]
    if np.isnan(brain_mm).any():
        return float(scan.image.data.mean())
    core = scan.image.crop_around(brain_mm, np.full(3, 2 * _BRAIN_CORE_HALF_WIDTH_MM * scan.head_scale))
    return float((core if core.data.size > 8 else scan.image).data.mean())


def add_noise_at_snr(scan: LabelledImage, snr: float, rng: np.random.Generator) -> LabelledImage:
    """Add magnitude noise to `scan` with an SD of the brain's signal over `snr`, ignoring the noise that it has."""
    data = scan.image.data.copy()
    artefacts.add_noise(data, measure_brain_signal(scan) / snr, 1.0, rng)
    return replace(scan, image=Image(data, scan.image.lps_from_voxel))


def corrupt_slices(
    scan: LabelledImage, spike_slice_count: int, dark_slice_count: int, rng: np.random.Generator
) -> LabelledImage:
    """Add spike stripes and signal dropout to that many distinct random slices through the brain of `scan`."""
    image = Image(scan.image.data.copy(), scan.image.lps_from_voxel)
    brain_k = transform_points(np.linalg.inv(image.lps_from_voxel), scan.keypoints_mm[BRAIN])[2]
    distances_mm = np.abs(np.arange(image.data.shape[2]) - brain_k) * image.voxel_mm[2]
    slice_indices = rng.permutation(np.flatnonzero(distances_mm <= _BRAIN_RADIUS_MM * scan.head_scale))
    spike_indices, other_indices = np.split(slice_indices, [spike_slice_count])
    amplitude = rng.uniform(*_SPIKE_AMPLITUDE_RANGE) * measure_brain_signal(scan)
    artefacts.darken_slices(image.data, other_indices[:dark_slice_count], rng)
    artefacts.add_spike_stripes(image.data, spike_indices, amplitude, rng)
    return replace(scan, image=image)


def lengthen_echo_time(scan: LabelledImage, factor: float) -> LabelledImage:
    """Approximate `scan` at `factor` times its echo time.

    Decay is exponential, so each voxel's signal relative to the brain's is raised to the power `factor`.
    """
    relative_signal = np.clip(scan.image.data / np.float32(measure_brain_signal(scan) + 1e-9), 0, 4)
    return replace(scan, image=Image(relative_signal ** np.float32(factor), scan.image.lps_from_voxel))


def darken_eye(scan: LabelledImage, eye_index: int) -> LabelledImage:
    """Cover the keypoint `eye_index` of `scan` with a sphere that has 20% of the brain's signal."""
    shapes = ShapeList(np.random.default_rng(0))
    radii_mm = np.full(3, _ORBIT_RADIUS_MM * scan.head_scale)
    dark_tissue = Tissue(0.2 * measure_brain_signal(scan), 0.3)
    shapes.add_ellipsoid(scan.keypoints_mm[eye_index], np.eye(3), radii_mm, dark_tissue)
    return _render_shapes(scan, shapes)


def enlarge_ventricles(scan: LabelledImage, rng: np.random.Generator) -> LabelledImage:
    """Simulate ventriculomegaly in `scan` with a bright ellipsoid of random size in each hemisphere."""
    shapes = ShapeList(rng)
    lps_from_head = compute_lps_from_head(scan.keypoints_mm)
    csf = Tissue(rng.uniform(1.2, 1.7) * measure_brain_signal(scan), 0.04)
    for side in 1, -1:
        centre_mm = transform_points(lps_from_head, scan.head_scale * np.array([14 * side, 8, 4]))
        radii_mm = scan.head_scale * rng.uniform((7, 22, 8), (12, 30, 13))
        shapes.add_ellipsoid(centre_mm, lps_from_head[:3, :3], radii_mm, csf)
    return _render_shapes(scan, shapes)


def _render_shapes(scan: LabelledImage, shapes: ShapeList) -> LabelledImage:
    image = Image(scan.image.data.copy(), scan.image.lps_from_voxel)
    shapes.render_into(image.data, np.zeros_like(image.data), image.lps_from_voxel, image.voxel_mm)
    return replace(scan, image=image)
