"""Head landmarks at 30 weeks, in the head coordinate frame.

The eye measurements are means over the labelled scans of Hoffmann et al. 2021.
"""

import numpy as np

from ...proto.keypoints import EYES
from ...proto.transforms import EYE_DEPRESSION_ANGLE_DEG
from ...tracker.body.growth import BRAIN_TO_EYES_MM, REFERENCE_WEEKS, compute_growth_scales
from .rigid_pairs import compute_pair_lengths_mm

BRAIN_TO_EYES_SD_MM = 2.6
"""The standard deviation of the distance from the brain centre to the midpoint of the eyes."""
INTEROCULAR_DISTANCE_MM = 32.7
"""The distance between the centres of the eyes."""
EYE_MIDPOINT_MM = -BRAIN_TO_EYES_MM * np.array(
    [0, np.cos(np.radians(EYE_DEPRESSION_ANGLE_DEG)), np.sin(np.radians(EYE_DEPRESSION_ANGLE_DEG))]
)
"""The position of the midpoint of the eyes, relative to the brain centre."""
SKULL_BASE_MM = np.array([0.0, 8.0, -42.0])
"""The position at which the skull joins the neck, relative to the brain centre."""


def estimate_gestational_weeks(frames_mm: np.ndarray) -> float:
    """Estimate the gestational age, from 20 to 38 weeks, from the median interocular distance.

    `frames_mm` holds keypoints of shape (frames, 16, 3). Return `REFERENCE_WEEKS` if no frame has both eyes.
    """
    distances_mm = compute_pair_lengths_mm(frames_mm, EYES)
    if np.isnan(distances_mm).all():
        return REFERENCE_WEEKS
    ages_weeks = np.arange(20.0, 39.0)
    expected_distances_mm = [INTEROCULAR_DISTANCE_MM * compute_growth_scales(weeks).head for weeks in ages_weeks]
    return float(np.interp(np.nanmedian(distances_mm), expected_distances_mm, ages_weeks))
