"""Series made from one real scan, in which the head rotates through artefacts that are fixed in the scanner."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from ...proto.transforms import compute_lps_from_head, make_affine, normalize_vectors, transform_points
from ...tracker.image.image import Image
from ..simulation import artefacts
from ..simulation.degradations import corrupt_slices, measure_brain_signal, resample_to_protocol, scale_scan
from ..simulation.diffusion import DiffusionModel
from ..simulation.exam import LabelledImage
from ..simulation.navigator import (
    BAND_DEPTH,
    NAVIGATOR_FOV_MM,
    NAVIGATOR_SNR,
    NAVIGATOR_VOXEL_MM,
    make_slice_band,
    resample_to_navigator,
)
from ..simulation.scanner_fields import DEFAULT_FIELDS, FieldRanges, ScannerFields
from .conditions import FOV_OFFSET_SD_MM, convert_to_volume
from .head_motion import insert_head, remove_head
from .navigator_series import LabelledVolume, draw_slice_offsets_mm

_SCANNER_GRID_MM = 3.0
"""Voxel size of the scanner-fixed grid on which the head is moved, before it is averaged into a navigator."""
_AXIS_JITTER_SD = 0.4
"""Standard deviation of the perturbation of the unit rotation axis in each step. Less gives a steadier rotation."""


@dataclass(frozen=True)
class SeriesOptions:
    """The motion, protocol and artefacts of a series. The defaults describe the navigators of a HASTE stack."""

    volume_count: int = 12
    max_rotation_deg: float = 90.0
    """Limit on the head's rotation from its first pose."""
    max_step_deg: float = 30.0
    """Limit on its rotation between consecutive volumes."""
    max_translation_mm: float = 20.0
    max_step_mm: float = 8.0
    """The same two limits for the position of the brain's centre."""
    scale: float = 1.0
    """Isotropic scale factor on the scan, to imitate a younger fetus."""
    voxel_mm: float = NAVIGATOR_VOXEL_MM
    snr: float = NAVIGATOR_SNR
    """The brain's signal, at `b_value`, divided by the SD of the added noise. That SD is constant in a series."""
    band_depth: float = BAND_DEPTH
    """Fraction of the signal lost in the saturation band; 0 for no band."""
    fields: FieldRanges = DEFAULT_FIELDS
    """Strengths of the B0 distortion, the bias field and the signal voids."""
    spike_slice_count: int = 0
    """Slices through the brain that have spike stripes, in a corrupted volume."""
    dark_slice_count: int = 0
    """Slices through the brain that lose 50 to 90% of their signal, in a corrupted volume."""
    corruption_probability: float = 0.5
    """Probability that a volume, including the first, is corrupted."""
    b_value: float = 0.0
    """Diffusion weighting in s/mm² of every volume after the first, each with a random gradient direction."""


def generate_rotating_head_series(
    scan: LabelledImage, seed: int, options: SeriesOptions = SeriesOptions()
) -> Iterator[LabelledVolume]:
    """Yield the volumes of one series, each with the true `lps_from_head` (4, 4), determined by `scan` and `seed`.

    Only the head moves, starting from its labelled pose in `scan`. As in a closed loop, the field of view and the slice
    that causes the saturation band follow the head with a delay of one volume. The true pose is the undistorted one.
    Motion, scanner fields, slice corruption and noise have separate random streams, so series with the same seed
    differ only in what their options change.
    """
    motion_rng, field_rng, protocol_rng, gradient_rng, slice_rng, noise_rng = np.random.default_rng(seed).spawn(6)
    scan = scale_scan(scan, options.scale)
    first_head = compute_lps_from_head(scan.keypoints_mm)
    fov_offset_mm = protocol_rng.normal(0, FOV_OFFSET_SD_MM, 3)
    slice_axis = protocol_rng.integers(3)
    slice_offsets_mm = draw_slice_offsets_mm(options.volume_count, scan.head_scale, protocol_rng)
    scene = _Scene(scan, first_head[:3, 3] + fov_offset_mm, options)
    fields = ScannerFields(scene.grid, first_head[:3, 3], scan.head_scale, options.fields, field_rng)
    noise_sd = scene.measure_brain_signal(options.b_value) / options.snr

    previous_head = first_head
    for index, lps_from_head in enumerate(draw_head_trajectory(first_head, options, motion_rng)):
        b_value = options.b_value if index else 0.0
        gradient_direction = normalize_vectors(gradient_rng.standard_normal(3))
        image = scene.render_image(lps_from_head, b_value, gradient_direction)
        if options.band_depth:
            normal = previous_head[:3, slice_axis]
            slice_centre_mm = previous_head[:3, 3] + slice_offsets_mm[index] * normal
            make_slice_band(normal, slice_centre_mm, options.band_depth).apply_attenuation(image)
        fields.apply_to(image.data)

        keypoints_mm = transform_points(lps_from_head @ np.linalg.inv(first_head), scan.keypoints_mm)
        moved_scan = LabelledImage(image, keypoints_mm, scan.head_scale)
        navigator = resample_to_navigator(moved_scan, options.voxel_mm, previous_head[:3, 3] + fov_offset_mm)
        if slice_rng.random() < options.corruption_probability:
            navigator = corrupt_slices(navigator, options.spike_slice_count, options.dark_slice_count, slice_rng)
        artefacts.add_noise(navigator.image.data, noise_sd, 1.0, noise_rng)
        yield LabelledVolume(convert_to_volume(navigator, index), lps_from_head)
        previous_head = lps_from_head


def draw_head_trajectory(first_head: np.ndarray, options: SeriesOptions, rng: np.random.Generator) -> list[np.ndarray]:
    """Return `options.volume_count` poses (4, 4) that start at `first_head` and respect the limits in `options`.

    Step sizes are uniform up to their limits. Rotation continues about nearly the same axis until a step would exceed
    `options.max_rotation_deg`; that step is rejected, and a new axis is drawn.
    """
    rotation, translation_mm = Rotation.identity(), np.zeros(3)
    mean_axis = normalize_vectors(rng.standard_normal(3))
    poses = [first_head]
    while len(poses) < options.volume_count:
        axis = normalize_vectors(rng.normal(mean_axis, _AXIS_JITTER_SD))
        step_deg = rng.uniform(0, min(options.max_step_deg, options.max_rotation_deg))
        step_mm = rng.uniform(0, min(options.max_step_mm, options.max_translation_mm))
        next_rotation = Rotation.from_rotvec(step_deg * axis, degrees=True) * rotation
        next_translation_mm = translation_mm + step_mm * normalize_vectors(rng.standard_normal(3))
        if np.degrees(next_rotation.magnitude()) > options.max_rotation_deg:
            mean_axis = normalize_vectors(rng.standard_normal(3))
        elif np.linalg.norm(next_translation_mm) <= options.max_translation_mm:
            rotation, translation_mm = next_rotation, next_translation_mm
            poses.append(make_affine(rotation.as_matrix() @ first_head[:3, :3], first_head[:3, 3] + translation_mm))
    return poses


class _Scene:
    """A real scan separated into a movable head and a static background, on a grid that is fixed in the scanner."""

    def __init__(self, scan: LabelledImage, centre_mm: np.ndarray, options: SeriesOptions) -> None:
        """Prepare a grid about `centre_mm` (3,) that contains the field of view at any of its positions."""
        self._scan = scan
        self._first_head = compute_lps_from_head(scan.keypoints_mm)
        self._centre_mm = centre_mm
        self._fov_mm = NAVIGATOR_FOV_MM + 2 * options.max_translation_mm
        self.grid = self._build_background(scan.image)
        self._backgrounds = {0.0: self.grid}
        """The background at each b-value. It is isotropic, so it does not depend on the gradient direction."""
        if options.b_value:
            self._diffusion = DiffusionModel(scan)
            self._backgrounds[options.b_value] = self._build_background(self._compute_source(options.b_value))

    def _build_background(self, source: Image) -> Image:
        headless = remove_head(source, self._first_head, self._scan.head_scale)
        return resample_to_protocol(headless, np.full(3, _SCANNER_GRID_MM), self._centre_mm, self._fov_mm)

    def _compute_source(self, b_value: float, gradient_direction: np.ndarray | None = None) -> Image:
        """Return the unmoved scan at `b_value`, for `gradient_direction` (3,) in its LPS; by default along z."""
        if not b_value:
            return self._scan.image
        direction = np.array([0.0, 0.0, 1.0]) if gradient_direction is None else gradient_direction
        return self._diffusion.compute_weighted_image(b_value, direction)

    def measure_brain_signal(self, b_value: float) -> float:
        """Return the mean signal in the centre of the brain at `b_value`."""
        return measure_brain_signal(replace(self._scan, image=self._compute_source(b_value)))

    def render_image(self, lps_from_head: np.ndarray, b_value: float, gradient_direction: np.ndarray) -> Image:
        """Return the scene with the head at `lps_from_head` (4, 4), for a gradient direction (3,) in the scanner."""
        motion = lps_from_head @ np.linalg.inv(self._first_head)
        source = self._compute_source(b_value, motion[:3, :3].T @ gradient_direction)
        return insert_head(self._backgrounds[b_value], source, self._first_head, self._scan.head_scale, motion)
