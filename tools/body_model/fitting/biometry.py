"""Biometric measurements of a body shape in the T-pose, as in the appendix of Liu et al. 2025.

In the T-pose, +x is the fetus's left and +y is superior. A "height" is a y coordinate.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import ConvexHull

from ....proto.keypoints import BRAIN, LEGS, TRUNK
from ....tracker.body.model import BodyModel
from ....tracker.keypoints.confidence import MIN_REPORTING_CONFIDENCE
from .registration import BodyRegistration

MEASUREMENT_NAMES = (
    "body_length_mm",
    "head_circumference_mm",
    "abdominal_circumference_mm",
    "femur_length_mm",
    "body_volume_ml",
)
_FEMUR_KEYPOINTS = np.array(LEGS)[:, :2]  # the hip and the knee of each side
_MIN_COVERAGE = 0.5  # the fraction of the relevant vertices that the masks must exceed for a measurement
_SLAB_HALF_THICKNESS_MM = 8.0  # the vertices within this distance of a height are relevant to its contour
_MAX_SD_FRAME_COUNT = 60
_EXPECTED_RANGE_SDS = 1.96  # the half-width of the range that contains 95% of a normal distribution


class Measurement(NamedTuple):
    """One measurement, in the unit that ends its name."""

    value: float
    sd: float | None
    """The SD over frames. It is None for a single frame, and for keypoints that come from an earlier fit."""


def measure_shape(body: BodyModel, vertices_mm: np.ndarray) -> np.ndarray:
    """Return the measurements of the (vertices, 3) T-pose `vertices_mm` of `body`, in `MEASUREMENT_NAMES` order."""
    keypoints_mm = body.keypoint_regressor @ vertices_mm
    heights_mm = vertices_mm[:, 1]
    is_left = body.v_template[:, 0] > 0
    sole_height_mm = (heights_mm[is_left].min() + heights_mm[~is_left].min()) / 2
    head_height_mm, abdomen_height_mm = _get_contour_heights_mm(keypoints_mm)
    femur_lengths_mm = np.linalg.norm(np.diff(keypoints_mm[_FEMUR_KEYPOINTS], axis=1), axis=-1)
    return np.array(
        [
            heights_mm.max() - sole_height_mm,
            compute_circumference(vertices_mm, body.f, head_height_mm),
            compute_circumference(vertices_mm, body.f, abdomen_height_mm),
            femur_lengths_mm.mean(),
            compute_mesh_volume(vertices_mm, body.f) / 1000,
        ]
    )


def measure_subject(registration: BodyRegistration) -> dict[str, Measurement | None]:
    """Return each measurement of a completed `registration` by name, or None where the data does not constrain it."""
    vertices_mm = 1000 * registration.body.compute_shaped_vertices(registration.betas)
    values = measure_shape(registration.body, vertices_mm).tolist()
    sds = _estimate_sds(registration)
    constraints = _find_constrained_measurements(registration, vertices_mm)
    return {
        name: Measurement(value, sd) if is_constrained else None
        for name, value, sd, is_constrained in zip(MEASUREMENT_NAMES, values, sds, constraints, strict=True)
    }


def compute_expected_ranges(weeks: float) -> dict[str, tuple[float, float]]:
    """Return the 2.5th and 97.5th percentiles of each measurement at the gestational age `weeks`, by name.

    They describe the default model's shape distribution, linearized at its mean. A user's model is not used, because
    it may describe a single subject.
    """
    body = BodyModel.load()
    mean_betas = body.interpolate_betas(weeks)

    def measure_betas(betas: np.ndarray) -> np.ndarray:
        return measure_shape(body, 1000 * body.compute_shaped_vertices(betas))

    independent_steps = np.linalg.cholesky(body.beta_covariance).T
    slopes = [(measure_betas(mean_betas + step) - measure_betas(mean_betas - step)) / 2 for step in independent_steps]
    means, half_widths = measure_betas(mean_betas), _EXPECTED_RANGE_SDS * np.linalg.norm(slopes, axis=0)
    limits = np.maximum([means - half_widths, means + half_widths], 0).T.tolist()
    return {name: (low, high) for name, (low, high) in zip(MEASUREMENT_NAMES, limits, strict=True)}


def compute_circumference(vertices: np.ndarray, faces: np.ndarray, height: float) -> float:
    """Return the perimeter of the convex hull of a mesh's cross-section at `height`, in the unit of `vertices`."""
    edge_starts = faces.ravel()
    edge_ends = np.roll(faces, 1, axis=1).ravel()
    is_crossing = (vertices[edge_starts, 1] < height) & (vertices[edge_ends, 1] >= height)
    below = vertices[edge_starts[is_crossing]]
    above = vertices[edge_ends[is_crossing]]
    fractions = (height - below[:, 1]) / (above - below)[:, 1]
    intersections = below + (above - below) * fractions[:, None]
    return float(ConvexHull(intersections[:, [0, 2]]).area)  # in 2D, `area` is the perimeter


def compute_mesh_volume(vertices: np.ndarray, faces: np.ndarray) -> float:
    """Return the volume of the closed mesh with the (triangles, 3) `faces`, in the cubed unit of `vertices`."""
    first, second, third = vertices[faces.T]
    return float(np.sum(first * np.cross(second, third)) / 6)


def _estimate_sds(registration: BodyRegistration) -> list[float | None]:
    """Return the SD of each measurement over the single-frame shape estimates of `registration`."""
    body = registration.body
    betas_per_frame = registration.estimate_betas_per_frame()
    sampled_betas = betas_per_frame[:: len(betas_per_frame) // _MAX_SD_FRAME_COUNT + 1]
    if len(sampled_betas) < 2 or any(observation.is_fitted for observation in registration.observations):
        return [None] * len(MEASUREMENT_NAMES)
    samples = [measure_shape(body, 1000 * body.compute_shaped_vertices(betas)) for betas in sampled_betas]
    return np.std(samples, axis=0, ddof=1).tolist()


def _find_constrained_measurements(registration: BodyRegistration, vertices_mm: np.ndarray) -> list[bool]:
    """Return whether the observations constrain each measurement of the registered shape `vertices_mm`."""
    heights_mm = vertices_mm[:, 1]
    is_matched = registration.find_matched_vertices()

    def is_height_covered(height_mm: float) -> bool:
        is_in_slab = np.abs(heights_mm - height_mm) < _SLAB_HALF_THICKNESS_MM
        return is_matched[is_in_slab].mean() > _MIN_COVERAGE

    has_length = is_height_covered(heights_mm.max()) and is_height_covered(heights_mm.min())
    contour_heights_mm = _get_contour_heights_mm(registration.body.keypoint_regressor @ vertices_mm)
    has_head, has_abdomen = map(is_height_covered, contour_heights_mm)
    has_femur = any(
        (observation.confidence[_FEMUR_KEYPOINTS] >= MIN_REPORTING_CONFIDENCE).all(1).any()
        for observation in registration.observations
    )
    has_volume = has_head and has_abdomen and bool(is_matched.mean() > _MIN_COVERAGE)
    return [has_length, has_head, has_abdomen, has_femur, has_volume]


def _get_contour_heights_mm(keypoints_mm: np.ndarray) -> tuple[float, float]:
    """Return the heights of the head contour (the brain centre) and the abdominal contour (the trunk centre)."""
    return keypoints_mm[BRAIN, 1], keypoints_mm[TRUNK, 1].mean()
