"""Fetal size by gestational age, from the INTERGROWTH-21st medians (Papageorghiou et al. 2014)."""

from math import log
from typing import NamedTuple

import numpy as np

from ...proto.keypoints import ARMS, BRAIN, EYES, KEYPOINTS, LEGS

REFERENCE_WEEKS = 30.0
"""The gestational age at which every scale is 1."""
BRAIN_TO_EYES_MM = 43.9
"""Distance from the brain centre to the eye midpoint at 30 weeks: the mean in the scans of Hoffmann et al. 2021."""
_IS_DISTAL_JOINT = np.isin(np.arange(len(KEYPOINTS)), [limb[1:] for limb in (*ARMS, *LEGS)])


class GrowthScales(NamedTuple):
    """Head circumference, abdominal circumference and femur length, each relative to its median at 30 weeks."""

    head: float
    girth: float
    limb: float


def compute_head_circumference_mm(weeks: float) -> float:
    """Return the median head circumference at gestational age `weeks`."""
    return -28.2849 + 1.69267 * weeks**2 - 0.397485 * weeks**2 * log(weeks)


def compute_abdominal_circumference_mm(weeks: float) -> float:
    """Return the median abdominal circumference at gestational age `weeks`."""
    return -81.3243 + 11.6772 * weeks - 0.000561865 * weeks**3


def compute_femur_length_mm(weeks: float) -> float:
    """Return the median length of the femoral shaft at gestational age `weeks`."""
    return -39.9616 + 4.32298 * weeks - 0.0380156 * weeks**2


def compute_growth_scales(weeks: float) -> GrowthScales:
    """Return the scales of the median fetus at gestational age `weeks`."""
    curves = compute_head_circumference_mm, compute_abdominal_circumference_mm, compute_femur_length_mm
    return GrowthScales(*(curve(weeks) / curve(REFERENCE_WEEKS) for curve in curves))


def estimate_head_scale(keypoints_mm: np.ndarray) -> float:
    """Return the head size relative to 30 weeks, from the brain-to-eye distance in the (16, 3) `keypoints_mm`."""
    return float(np.linalg.norm(keypoints_mm[EYES].mean(0) - keypoints_mm[BRAIN])) / BRAIN_TO_EYES_MM


def compute_bone_scales(weeks: float) -> np.ndarray:
    """Return the (16, 16) distances between keypoints at gestational age `weeks`, relative to those at 30 weeks.

    A pair that includes an elbow, wrist, knee or ankle scales with the femur. Other pairs scale with the head.
    """
    scales = compute_growth_scales(weeks)
    return np.where(_IS_DISTAL_JOINT[:, None] | _IS_DISTAL_JOINT, scales.limb, scales.head)
