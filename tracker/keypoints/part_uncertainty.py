"""Head and trunk poses derived from keypoints alone, with uncertainty predicted from the keypoint confidence."""

import numpy as np

from ...proto import Part
from ...proto.keypoints import HEAD, TRUNK
from .config import KEYPOINT_CONFIG


def create_head_part(lps_from_part: np.ndarray, confidence: np.ndarray) -> Part:
    """Return a valid head with the (4, 4) pose `lps_from_part`, and SDs predicted from the (16,) `confidence`."""
    sd_mm = _predict_sd(confidence[HEAD], *KEYPOINT_CONFIG.head_sd_mm)
    sd_deg = _predict_sd(confidence[HEAD], *KEYPOINT_CONFIG.head_sd_deg)
    return Part(True, lps_from_part, sd_mm, sd_deg)


def create_trunk_part(lps_from_part: np.ndarray, confidence: np.ndarray) -> Part:
    """Return a valid trunk with the (4, 4) pose `lps_from_part`, and SDs predicted from the (16,) `confidence`."""
    sd_mm = _predict_sd(confidence[TRUNK], *KEYPOINT_CONFIG.trunk_sd_mm)
    sd_deg = _predict_sd(confidence[TRUNK], *KEYPOINT_CONFIG.trunk_sd_deg)
    return Part(True, lps_from_part, sd_mm, sd_deg)


def _predict_sd(confidence: np.ndarray, min_sd: float, slope: float) -> float:
    """Return a standard deviation that grows quadratically as the lowest value in `confidence` falls below 1."""
    return float(min_sd + slope * (1 - confidence.min()) ** 2)
