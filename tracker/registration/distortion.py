"""Estimates the B0 distortion around the head from its motion, and corrects poses for it.

EPI is displaced along the phase-encoding axis by a field that is fixed in the scanner. A head that rotates through it
is sheared differently than in the reference, which biases a rigid registration. The same shear leaves a non-rigid
residual, from which the field is estimated as a quadratic polynomial.
"""

from itertools import product

import numpy as np
from scipy.special import softmax

from ...proto.transforms import (
    add_arc_length_mm,
    compute_pose_distance,
    find_nearest_rotation,
    make_affine,
    normalize_vectors,
)
from .reference import Reference
from .roi import ROI_CENTRE_MM, ROI_RADII_MM
from .search import PoseSearch

_TERM_COUNT = 9  # three linear and six quadratic terms; a constant displacement changes no motion
_UNIT_MM = 40.0  # each coefficient is a displacement in mm at this distance from the reference's brain centre
_PRIOR_SD_MM = 1.2
_RESIDUAL_SD_FACTOR = 3.5  # smoothed samples are correlated
_COEFFICIENT_GAIN = 1.6  # noise in the reference's gradients shrinks the least-squares estimate
_FORGETTING_FACTOR = 0.85  # per volume; the reference's own artefacts would otherwise accumulate as evidence
# An in-plane shear deforms the head alike under both hypotheses, but rotates it in opposite directions. A hypothesis
# must therefore explain more than the other by a multiple of this fraction, however low the noise is.
_MODEL_ERROR_FRACTION = 0.07
_MIN_DISPLACEMENT_MM = 6.0  # a head that is nearer to its reference pose gives no evidence
_MAX_SAMPLE_COUNT = 3000
_DIRECTIONS = np.array([direction for direction in product((-1, 0, 1), repeat=3) if any(direction)])
_SKULL_POINTS_MM = ROI_CENTRE_MM + ROI_RADII_MM * normalize_vectors(_DIRECTIONS)


class DistortionEstimate:
    """The field in a series whose `reference` volume has the 4x4 affine `lps_from_voxel`.

    Either in-plane axis can be the phase-encoding axis, so both hypotheses are estimated, and averaged by likelihood.
    """

    def __init__(self, reference: Reference, lps_from_voxel: np.ndarray) -> None:
        self._reference = reference
        self._reference_axes = self._axes = _get_unit_axes(lps_from_voxel)[:2]
        """(2, 3): the phase-encoding direction of each hypothesis, in the reference and in the latest volume."""
        self._information = np.zeros((2, _TERM_COUNT, _TERM_COUNT))
        self._information_vector = np.zeros((2, _TERM_COUNT, 1))
        self._coefficients_mm: np.ndarray | None = None
        """(2, 9), multiplied by the probability of each hypothesis."""

    def correct_pose(self, lps_from_head: np.ndarray, lps_from_voxel: np.ndarray) -> np.ndarray:
        """Return the 4x4 `lps_from_head`, registered in a volume with `lps_from_voxel`, without the field's bias."""
        if self._coefficients_mm is None:
            return lps_from_head
        points_mm = self._reference.head_scale * _SKULL_POINTS_MM.T

        def undistort_points(pose: np.ndarray, axes: np.ndarray) -> np.ndarray:
            displacements_mm = (axes @ pose[:3, :3]).T @ self._coefficients_mm @ self._evaluate_terms(pose, points_mm)
            return np.asarray(points_mm - displacements_mm)

        source = undistort_points(self._reference.lps_from_head, self._reference_axes)
        target = undistort_points(lps_from_head, self._match_axes(lps_from_voxel))
        source_centre, target_centre = source.mean(1), target.mean(1)
        rotation = find_nearest_rotation((target - target_centre[:, None]) @ source.T)
        return lps_from_head @ make_affine(rotation, target_centre - rotation @ source_centre)

    def add_registration(self, search: PoseSearch, lps_from_voxel: np.ndarray) -> None:
        """Update the field from the residual of the accepted `search`, in a volume with the 4x4 `lps_from_voxel`."""
        self._axes = self._match_axes(lps_from_voxel)
        reference, lps_from_head = search.reference, search.result.lps_from_head
        distance_mm, angle_deg = compute_pose_distance(lps_from_head, self._reference.lps_from_head)
        if search.has_two_copies or add_arc_length_mm(distance_mm, angle_deg, _UNIT_MM) < _MIN_DISPLACEMENT_MM:
            return
        stage = search.fine_stage._replace(max_sample_count=_MAX_SAMPLE_COUNT)
        samples = reference.draw_samples(search.image, lps_from_head, stage)
        rows = reference.linearize_samples(samples, stage).astype(float) / _RESIDUAL_SD_FACTOR
        jacobian, residuals, gradients = rows[:-1], rows[-1:], rows[:3]
        reference_part, current_part = (
            (axes @ pose[:3, :3] @ gradients)[:, None] * self._evaluate_terms(pose, samples[:3])
            for pose, axes in ((reference.lps_from_head, self._reference_axes), (lps_from_head, self._axes))
        )
        # Only the part of the field's effect that neither the pose nor the intensity model can absorb is evidence.
        field_jacobian = reference_part - current_part
        cross_products = field_jacobian @ jacobian.T
        projections = cross_products @ np.linalg.pinv(jacobian @ jacobian.T, hermitian=True)
        information = field_jacobian @ field_jacobian.mT - projections @ cross_products.mT
        information_vector = field_jacobian @ residuals.T - projections @ (jacobian @ residuals.T)
        self._information = _FORGETTING_FACTOR * self._information + information
        self._information_vector = _FORGETTING_FACTOR * self._information_vector + information_vector

        precision = self._information + np.eye(_TERM_COUNT) / _PRIOR_SD_MM**2
        coefficients_mm = np.linalg.solve(precision, self._information_vector)
        explained = (coefficients_mm * self._information_vector).sum((1, 2))
        log_likelihoods = (explained - np.linalg.slogdet(precision).logabsdet) / 2
        log_likelihoods /= 1 + _MODEL_ERROR_FRACTION * explained.max()
        self._coefficients_mm = _COEFFICIENT_GAIN * softmax(log_likelihoods)[:, None] * coefficients_mm[..., 0]

    def _evaluate_terms(self, lps_from_head: np.ndarray, points_mm: np.ndarray) -> np.ndarray:
        """Return the (9, N) polynomial terms at the (3, N) `points_mm` of a head at the 4x4 `lps_from_head`."""
        offset_mm = lps_from_head[:3, 3:] - self._reference.lps_from_head[:3, 3:]
        x, y, z = (lps_from_head[:3, :3] @ points_mm + offset_mm) / _UNIT_MM
        return np.array([x, y, z, x * x, y * y, z * z, x * y, x * z, y * z])

    def _match_axes(self, lps_from_voxel: np.ndarray) -> np.ndarray:
        """Return the (2, 3) axes of `lps_from_voxel` nearest to the latest ones, whatever their order and signs."""
        axes = _get_unit_axes(lps_from_voxel)
        signed_axes = np.concatenate([axes, -axes])
        return signed_axes[(self._axes @ signed_axes.T).argmax(1)]


def _get_unit_axes(lps_from_voxel: np.ndarray) -> np.ndarray:
    return normalize_vectors(lps_from_voxel[:3, :3].T)
