"""A simulated cohort for body-model learning: shapes outside the initial model's shape space, as 3 mm masks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numba import njit
from scipy.spatial.transform import Rotation

from ...proto import Smpl
from ...proto.keypoints import BRAIN
from ...proto.transforms import make_affine, transform_points
from ...tracker.body.model import BodyModel
from ..body_model.fitting.observations import Observation
from ..body_model.fitting.surfaces import compute_mesh_surface, extract_mask_surface
from ..body_model.template.anatomy import EXTREMITY_ANGLE_INDICES, JOINTS

_MASK_VOXEL_MM = 3.0
_AGE_RANGE_WEEKS = 24, 37
_MODE_COUNT = 5
_MODE_SD_MM = 1.3
"""Standard deviation of each mode of shape variation, along the surface normal."""
_COMMON_SD_MM = 2.0
"""Standard deviation of the displacement that all subjects have in common."""
_INDIVIDUAL_SD_MM = 0.4
"""Standard deviation of the displacement that is independent for each subject."""
_WAVELENGTH_MM = 140.0
"""Typical wavelength of these displacement fields."""
_KEYPOINT_NOISE_SD_MM = 1.5
_POSE_OFFSET_MM = 1.5
"""Displacement of the surface at a joint that is flexed by 90 degrees."""
_FRAME_INDEX_STEP = 100
"""Poses are independent, so their indices are too far apart for keypoints to be interpolated between them."""


@dataclass(frozen=True, eq=False)
class CohortSubject:
    """One simulated fetus in several poses."""

    body: BodyModel
    """A model whose template is this fetus's true shape."""
    poses: list[Smpl]

    def simulate_scans(self, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield for each pose: noisy keypoints (16, 3) in mm with no brain, a body mask, and the mask's affine."""
        template_m = self.body.v_template
        for smpl in self.poses:
            skinning = self.body.compute_skinning(smpl)
            vertices_mm = 1000 * skinning.pose_vertices(template_m)
            true_keypoints_mm = 1000 * self.body.keypoint_regressor @ skinning.apply_blend_transforms(template_m)
            keypoints_mm = rng.normal(true_keypoints_mm, _KEYPOINT_NOISE_SD_MM)
            keypoints_mm[BRAIN] = np.nan
            lps_from_voxel = make_affine(_MASK_VOXEL_MM * np.eye(3), vertices_mm.min(0) - rng.uniform(6, 9, 3))
            triangles = transform_points(np.linalg.inv(lps_from_voxel), vertices_mm)[self.body.f]
            yield keypoints_mm, voxelise_mesh(triangles), lps_from_voxel

    def simulate_frames(self, rng: np.random.Generator) -> list[Observation]:
        """Return the results of `simulate_scans` as observations for body fitting."""
        return [
            Observation.from_labels(_FRAME_INDEX_STEP * index, keypoints_mm, extract_mask_surface(mask, lps_from_voxel))
            for index, (keypoints_mm, mask, lps_from_voxel) in enumerate(self.simulate_scans(rng))
        ]


def simulate_cohort(initial_model: BodyModel, pose_count: int, seed: int) -> Iterator[CohortSubject]:
    """Yield subjects without end, each in `pose_count` poses.

    A subject is a shape of `initial_model`, displaced along its normals by the sum of a field common to the cohort,
    five modes with random coefficients, and an individual field.
    """
    rng = np.random.default_rng(seed)
    surface = compute_mesh_surface(1000.0 * initial_model.v_template, initial_model.f)

    def draw_displacement_m(sd_mm: float) -> np.ndarray:
        """Return a left-right symmetric displacement (vertices, 3) in metres: a sum of 12 random plane waves."""
        wave_vectors = rng.normal(0, 2 * np.pi / _WAVELENGTH_MM / np.sqrt(3), (3, 12))
        mirrored_mm = np.c_[np.abs(surface.points_mm[:, 0]), surface.points_mm[:, 1:]]
        amplitudes = np.cos(mirrored_mm @ wave_vectors + rng.uniform(0, 2 * np.pi, 12)).sum(1) / np.sqrt(6)
        return sd_mm / 1000 * amplitudes[:, None] * surface.normals

    common_m = draw_displacement_m(_COMMON_SD_MM)
    modes_m = np.stack([draw_displacement_m(_MODE_SD_MM) for _ in range(_MODE_COUNT)], axis=2)
    # The surface moves outwards as its joint flexes. Flexion is measured by the decrease in the rotation's trace.
    flexion_weights = np.einsum("vj,ab->vjab", initial_model.weights[:, 1:], -np.eye(3) / 2)
    flexion_weights = flexion_weights.reshape(len(common_m), 1, -1)
    posedirs = (_POSE_OFFSET_MM / 1000 * surface.normals[..., None] * flexion_weights).astype(np.float32)
    while True:
        weeks = rng.uniform(*_AGE_RANGE_WEEKS)
        betas = rng.multivariate_normal(initial_model.interpolate_betas(weeks), initial_model.beta_covariance)
        displacement_m = common_m + modes_m @ rng.standard_normal(_MODE_COUNT) + draw_displacement_m(_INDIVIDUAL_SD_MM)
        template_m = initial_model.compute_shaped_vertices(betas) + (weeks / 30) * displacement_m
        body = replace(initial_model, v_template=template_m, posedirs=posedirs)
        yield CohortSubject(body, [_draw_pose(initial_model, rng) for _ in range(pose_count)])


def _draw_pose(body: BodyModel, rng: np.random.Generator) -> Smpl:
    """Draw a pose from the prior of `body`. As in real series, limbs may touch each other and the trunk."""
    body_pose = np.zeros(3 * len(JOINTS) - 3)
    angles = rng.multivariate_normal(body.angle_mean, body.angle_covariance)
    body_pose[body.free_angles] = angles.clip(*body.angle_limits.T)
    body_pose[EXTREMITY_ANGLE_INDICES] = rng.normal(0, 0.25, len(EXTREMITY_ANGLE_INDICES))
    return Smpl(Rotation.random(rng=rng).as_rotvec(), body_pose, np.zeros(3), np.zeros(body.shapedirs.shape[2]))


@njit(cache=True)
def voxelise_mesh(triangles: np.ndarray) -> np.ndarray:
    """Return the boolean mask of a closed mesh, whose `triangles` (n, 3, 3) are in positive voxel coordinates.

    A voxel is inside if its centre has a positive winding number, so overlapping parts merge.
    """
    shape = int(triangles[..., 0].max()) + 3, int(triangles[..., 1].max()) + 3, int(triangles[..., 2].max()) + 3
    winding_numbers = np.zeros(shape, np.int8)
    for corners in triangles:
        origin, edge_u, edge_v = corners[0], corners[1] - corners[0], corners[2] - corners[0]
        determinant = edge_u[0] * edge_v[1] - edge_u[1] * edge_v[0]
        if determinant == 0:
            continue
        for i in range(int(np.ceil(corners[:, 0].min())), int(corners[:, 0].max()) + 1):
            for j in range(int(np.ceil(corners[:, 1].min())), int(corners[:, 1].max()) + 1):
                # (u, v) / determinant are the barycentric coordinates at which the ray along k meets the triangle.
                u = (i - origin[0]) * edge_v[1] - (j - origin[1]) * edge_v[0]
                v = (j - origin[1]) * edge_u[0] - (i - origin[0]) * edge_u[1]
                if min(u / determinant, v / determinant) >= 0 and (u + v) / determinant <= 1:
                    first_k = int(np.ceil(origin[2] + (u * edge_u[2] + v * edge_v[2]) / determinant))
                    winding_numbers[i, j, first_k:] -= int(np.sign(determinant))
    return winding_numbers > 0
