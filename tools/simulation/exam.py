"""A simulated exam: one mother, one fetus and one set of scanner properties, imaged in any pose on any grid."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from ...proto.keypoints import BRAIN
from ...proto.transforms import make_affine, transform_points
from ...tracker.body.growth import compute_growth_scales, estimate_head_scale
from ...tracker.image.image import Image
from . import artefacts
from .anatomy import Fetus
from .brain_atlas import BrainAtlas
from .mother import Mother
from .tissues import TRAINING_RANGES, TissueRanges, draw_tissues


@dataclass(frozen=True, eq=False)
class LabelledImage:
    """A real or simulated image with its ground truth."""

    image: Image
    keypoints_mm: np.ndarray
    """(16, 3) in LPS; NaN where not labelled."""
    head_scale: float
    """Head size relative to 30 weeks."""
    body_mask: Image | None = None
    """Fraction of each voxel that the fetus fills."""
    brain_mask: Image | None = None
    """Fraction of each voxel that is inside the skull."""


class SimulatedExam:
    """Acquires images in which the anatomy, the contrast, the B0 distortion and the coil sensitivity are constant."""

    def __init__(
        self,
        seed: int,
        weeks: float,
        centre_mm: np.ndarray,
        tissue_ranges: TissueRanges = TRAINING_RANGES,
        atlas: BrainAtlas | None = None,
        extra_fluid_mm: float = 0.0,
    ) -> None:
        """Draw from `seed` an exam at the gestational age `weeks`, with the uterus centred on `centre_mm` (3,).

        If `atlas` is None, the brain is made of ellipsoids. `extra_fluid_mm` dilates the amniotic sac.
        """
        self._atlas = atlas
        self._rng = np.random.default_rng(seed)
        self._weeks = weeks
        self._fetus_seed, mother_seed, self._scanner_seed = self._rng.integers(2**32, size=3)
        self._tissues = draw_tissues(self._rng, tissue_ranges)
        self._mother = Mother(centre_mm, compute_growth_scales(weeks).limb, mother_seed, self._tissues, extra_fluid_mm)

    def acquire_image(
        self, keypoints_mm: np.ndarray, shape: tuple[int, ...], lps_from_voxel: np.ndarray, empty: bool = False
    ) -> LabelledImage:
        """Image the fetus in the pose `keypoints_mm` (16, 3) on the grid of `shape` and `lps_from_voxel` (4, 4).

        If `empty` is true, the uterus is rendered without the fetus. The returned keypoints and masks are displaced
        by the B0 distortion, as the image is.
        """
        image = Image(np.empty(shape, np.float32), lps_from_voxel)
        body_mask = np.empty(shape, np.float32)
        fetus = Fetus(keypoints_mm, self._weeks, self._tissues, self._fetus_seed, self._atlas)
        self._render_slice_packages(fetus, image, body_mask, keypoints_mm.mean(0), empty)
        brain_mask = fetus.compute_brain_mask(image) * (not empty)
        keypoint_voxels = transform_points(np.linalg.inv(lps_from_voxel), keypoints_mm)

        # `scanner_rng` restarts for every image, so what it draws is constant through the exam.
        scanner_rng = np.random.default_rng(self._scanner_seed)
        distortion_mm = scanner_rng.uniform(0.5, 3.5) * artefacts.draw_smooth_noise(scanner_rng, shape, 1.3)
        distortion_voxels = distortion_mm / float(image.voxel_mm[1])
        artefacts.apply_distortion([image.data, body_mask, brain_mask], keypoint_voxels, distortion_voxels, axis=1)
        self._add_intensity_artefacts(image, keypoints_mm[BRAIN], scanner_rng)
        return LabelledImage(
            image,
            transform_points(lps_from_voxel, keypoint_voxels),
            estimate_head_scale(keypoints_mm),
            Image(body_mask, lps_from_voxel),
            Image(brain_mask, lps_from_voxel),
        )

    def _render_slice_packages(
        self, fetus: Fetus, image: Image, body_mask: np.ndarray, pivot_mm: np.ndarray, empty: bool
    ) -> None:
        """Fill `image` and `body_mask`, with opposite rigid motions about `pivot_mm` in the even and odd slices.

        This models breathing and intra-volume motion. The labels are midway between the two slice packages.
        """
        motion_sd = min(0.55 * self._rng.exponential() ** 1.5, 3.5)
        rotation_deg, translation_mm = self._rng.normal(0, motion_sd, (2, 3))
        for first_slice, sign in (0, 1), (1, -1):
            rotation = Rotation.from_rotvec(sign * 0.5 * rotation_deg, degrees=True).as_matrix()
            motion = make_affine(rotation, pivot_mm - rotation @ pivot_mm + sign * translation_mm)
            voxel_from_package = make_affine(np.diag([1, 1, 2]), np.array([0, 0, first_slice]))
            lps_from_package = motion @ image.lps_from_voxel @ voxel_from_package
            package_shape = image.data[:, :, first_slice::2].shape
            package = self._mother.render_background(fetus.shapes, package_shape, lps_from_package, image.voxel_mm)
            occupancy = np.zeros_like(package)
            if not empty:
                fetus.render_into(Image(package, lps_from_package), occupancy, image.voxel_mm)
            image.data[:, :, first_slice::2] = package
            body_mask[:, :, first_slice::2] = occupancy

    def _add_intensity_artefacts(self, image: Image, brain_mm: np.ndarray, scanner_rng: np.random.Generator) -> None:
        """Add dephasing, ringing, a saturation band, a Nyquist ghost, a bias field, spin history and noise."""
        data = image.data
        artefacts.apply_edge_dephasing(data, scanner_rng.uniform(0, 1.2))
        artefacts.add_gibbs_ringing(data, scanner_rng.uniform(0, 0.9))
        if scanner_rng.random() < 0.12:
            band = artefacts.draw_saturation_band(brain_mm + self._rng.normal(0, 15, 3), self._rng)
            band.apply_attenuation(image)
        if scanner_rng.random() < 0.4:
            data += scanner_rng.uniform(0.01, 0.07) * np.roll(data, data.shape[1] // 2, axis=1)
        artefacts.apply_coil_sensitivity(data, scanner_rng, 1.0)
        artefacts.add_spin_history(data, self._rng)
        noise_sd = 0.008 * 7 ** scanner_rng.random()
        artefacts.add_noise(data, noise_sd, scanner_rng.uniform(1, 4), self._rng)


def make_centred_grid(centre_mm: np.ndarray, shape: tuple[int, ...], voxel_mm: np.ndarray) -> np.ndarray:
    """Return `lps_from_voxel` (4, 4) of an axial grid of `shape` and `voxel_mm` (3,), centred on `centre_mm` (3,)."""
    return make_affine(np.diag(voxel_mm), centre_mm - voxel_mm * (np.array(shape) - 1) / 2)
