"""The axial brain stack that the virtual scanner's operator prescribes on the first navigator."""

import numpy as np

from ....proto import Plan
from ....proto.transforms import make_affine
from ....tracker.body.growth import compute_growth_scales

SLICE_THICKNESS_MM = 3.0
"""Thickness of the anatomical slices."""
# Semi-axes of the ellipsoid that models the brain at 30 weeks, along the head's left, posterior and superior axes.
_BRAIN_RADII_AT_30_WEEKS_MM = np.array([35.0, 44.0, 33.0])


def sample_brain_points_mm(gestational_weeks: float) -> np.ndarray:
    """Return grid points (N, 3) that fill an ellipsoidal brain at `gestational_weeks`, in mm in the head's frame."""
    cube = np.moveaxis(np.indices((21,) * 3), 0, -1).reshape(-1, 3) / 10 - 1
    unit_ball = cube[np.linalg.norm(cube, axis=1) <= 1]
    return unit_ball * _BRAIN_RADII_AT_30_WEEKS_MM * compute_growth_scales(gestational_weeks).head


def plan_brain_stack(brain_points_mm: np.ndarray, lps_from_head: np.ndarray, series: str) -> Plan:
    """Return a plan for `series` whose axial stack covers `brain_points_mm` (N, 3) at `lps_from_head` (4, 4)."""
    slice_count = int(2 * np.ceil(brain_points_mm[:, 2].max() / SLICE_THICKNESS_MM))
    return Plan(
        "follow", count=slice_count, thickness_mm=SLICE_THICKNESS_MM, lps_from_stack=lps_from_head, series=series
    )


def get_stack_pose(geometry: np.void) -> np.ndarray:
    """Return the pose (4, 4) of the stack in `geometry`, which is the `lps` or `device` record of a pull reply."""
    return make_affine(np.c_[geometry["read"], geometry["phase"], geometry["slice"]], geometry["centre_mm"])
