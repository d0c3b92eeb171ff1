"""Temporal stabilization of keypoints by template matching.

Network predictions jitter with image noise. A keypoint is therefore static, and keeps its earlier position, until the
image around it changes by more than a sub-voxel translation. Templates are compared in patient coordinates, so the
field of view may move between volumes.
"""

from typing import NamedTuple

import numpy as np

from ...proto import KEYPOINTS
from ...proto.keypoints import HEAD
from ..image.image import Image
from ..image.template_matching import TemplatePatches
from .confidence import MIN_DETECTION_CONFIDENCE
from .config import KEYPOINT_CONFIG
from .position_evidence import PositionEvidence

_IS_BODY_KEYPOINT = ~np.isin(range(len(KEYPOINTS)), HEAD)  # all but the brain and the eyes


class KeypointSet(NamedTuple):
    """The keypoints of one volume, each either newly detected or propagated from an earlier volume."""

    keypoints_mm: np.ndarray
    """(16, 3) LPS positions; NaN for an absent keypoint."""
    confidence: np.ndarray
    """(16,) probability that each keypoint is within 10 mm."""
    is_static: np.ndarray
    """(16,) True for a keypoint that was propagated from an earlier volume."""

    @property
    def is_body_static(self) -> bool:
        """True if every keypoint outside the head is static."""
        return bool(self.is_static[_IS_BODY_KEYPOINT].all())

    @classmethod
    def from_detection(cls, keypoints_mm: np.ndarray, confidence: np.ndarray) -> KeypointSet:
        """Return a set of the (16, 3) `keypoints_mm` and the (16,) `confidence` in which no keypoint is static."""
        return cls(keypoints_mm, confidence, np.zeros(len(confidence), bool))


class KeypointStabilizer:
    """Stores a template patch per keypoint, and propagates the keypoints whose templates still match.

    A template comes from the volume in which its keypoint last moved, so slow drift accumulates until it is detected.
    """

    def __init__(self) -> None:
        self._last_detection_image: Image | None = None
        self._templates: TemplatePatches | None = None
        self._template_positions_mm = np.full((len(KEYPOINTS), 3), np.nan)
        self._confidence = np.zeros(len(KEYPOINTS))
        self._evidence = PositionEvidence()

    def propagate_static_keypoints(self, image: Image) -> KeypointSet:
        """Match the templates in the normalized `image`, and return the stored keypoints plus their translations.

        A keypoint whose template does not match is NaN and is not static.
        """
        shifts_mm = self._templates.estimate_shifts_mm(image) if self._templates else np.nan
        keypoints_mm = self._template_positions_mm + shifts_mm
        is_static = np.isfinite(keypoints_mm).all(1)
        # An undetected keypoint was estimated by the body model, so it is static only if all detected ones are.
        was_detected = self._confidence > MIN_DETECTION_CONFIDENCE
        is_static &= was_detected | is_static[was_detected & _IS_BODY_KEYPOINT].all()
        return KeypointSet(keypoints_mm, self._confidence.copy(), is_static)

    def merge_detection(self, image: Image, propagated: KeypointSet, detected: KeypointSet) -> KeypointSet:
        """Return the static keypoints of `propagated`, and the keypoints of `detected` for all others.

        A distant detection replaces a static keypoint if `image` changed at the detected position, if the body
        moved and the detection has a much higher confidence, or if repeated detections favour its position.
        """
        distances_mm = np.linalg.norm(detected.keypoints_mm - propagated.keypoints_mm, axis=1)
        is_confirmed = distances_mm < KEYPOINT_CONFIG.static_match_mm
        is_conflicting = propagated.is_static & ~is_confirmed & (detected.confidence > MIN_DETECTION_CONFIDENCE)

        # A false detection on static maternal tissue never fails the template test, so other motion must override it.
        is_more_confident = detected.confidence > propagated.confidence + KEYPOINT_CONFIG.static_override_margin
        is_overridden = is_conflicting & is_more_confident & (not propagated.is_body_static)
        if self._last_detection_image and is_conflicting.any():
            patches = TemplatePatches.extract_patches(self._last_detection_image, detected.keypoints_mm[is_conflicting])
            is_overridden[is_conflicting] |= np.isnan(patches.estimate_shifts_mm(image)).any(1)

        is_static = propagated.is_static & ~is_overridden
        is_static &= ~self._evidence.add_detection(detected.keypoints_mm, detected.confidence, is_confirmed, is_static)

        static_confidence = (propagated.confidence + detected.confidence * is_confirmed) / 2
        keypoints_mm = np.where(is_static[:, None], propagated.keypoints_mm, detected.keypoints_mm)
        return KeypointSet(keypoints_mm, np.where(is_static, static_confidence, detected.confidence), is_static)

    def store_templates(self, image: Image, keypoints: KeypointSet) -> None:
        """Extract new templates from `image` for the non-static `keypoints`. Call this after each network inference.

        All positions must be finite: pass the body model's estimate for an undetected keypoint.
        """
        is_static = keypoints.is_static
        self._template_positions_mm[~is_static] = keypoints.keypoints_mm[~is_static]
        self._confidence = keypoints.confidence
        self._evidence.start_positions(~is_static, keypoints.confidence)
        templates = TemplatePatches.extract_patches(image, self._template_positions_mm)
        # The patch shape changes with the voxel size. All templates are then replaced.
        if self._templates and self._templates.voxels.shape == templates.voxels.shape:
            templates.lps_from_patch[is_static] = self._templates.lps_from_patch[is_static]
            templates.voxels[is_static] = self._templates.voxels[is_static]
        self._templates = templates
        self._last_detection_image = image
