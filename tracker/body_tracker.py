"""The body stage: stabilizes the keypoints over time, fits the SMPL model to them, and validates the trunk."""

from typing import NamedTuple

import numpy as np

from ..proto import Smpl, Volume
from ..proto.causes import Cause
from ..proto.keypoints import HEAD, TRUNK
from .body.config import BODY_CONFIG
from .body.fitter import BodyFitter
from .body.model import BodyModel
from .frame import FrameContext
from .head.result import HeadResult
from .image.image import Image
from .keypoints.confidence import (
    MIN_DETECTION_CONFIDENCE,
    MIN_REPORTING_CONFIDENCE,
    MIN_VALID_CONFIDENCE,
    downweight_by_fit_residual,
)
from .keypoints.detector import EMPTY_PRIOR, KeypointDetection, TemporalPrior, create_brain_prior
from .keypoints.stabilizer import KeypointSet, KeypointStabilizer
from .keypoints.validation import is_fetus_present
from .manifest import Manifest


class BodyEstimate(NamedTuple):
    """The keypoints and the SMPL parameters in one volume."""

    keypoints_mm: np.ndarray
    """(16, 3) in LPS. An undetected keypoint has the position that the body model predicts."""
    confidence: np.ndarray
    """(16,)."""
    smpl: Smpl


class BodyResult(NamedTuple):
    """The output of the body stage."""

    mask_logits: Image
    estimate: BodyEstimate | None
    """None if fewer than three keypoints were detected."""
    trunk_invalid_cause: Cause | None


class BodyTracker:
    """Tracks the body of one fetus. `prior` is the previous volume's result, for the next keypoint detection."""

    def __init__(self, body: BodyModel, manifest: Manifest) -> None:
        self._fitter = BodyFitter(body)
        self._manifest = manifest
        self._reset_keypoints(EMPTY_PRIOR)

    def _reset_keypoints(self, prior: TemporalPrior) -> None:
        self.prior = prior
        self._stabilizer = KeypointStabilizer()
        self._detection: KeypointDetection | None = None
        self._skipped_inference_count = 0
        self._static_inference_count = 0

    def reset_shape(self, gestational_weeks: float | None) -> None:
        """Reset the SMPL fit to the mean shape at `gestational_weeks`, or to the prior over all ages for None."""
        self._fitter.reset(gestational_weeks)

    def select_twin(self, near_mm: np.ndarray) -> None:
        """Discard the keypoints, and bias the next detection towards the brain near the LPS position `near_mm`."""
        self._reset_keypoints(create_brain_prior(near_mm))

    def update_body(self, frame: FrameContext, head: HeadResult) -> BodyResult:
        """Return the body in `frame`, given the result `head` of the head stage.

        Inference is skipped while the head is valid and every keypoint below it is static. The number of consecutive
        skips is limited, because an undetected limb can move into view without changing any template.
        """
        static = self._stabilizer.propagate_static_keypoints(frame.normalized_image)
        frame.timer.record_stage("stillness")
        can_skip_inference = head.is_valid and static.is_body_static and not frame.has_detection
        if (
            can_skip_inference
            and self._detection
            and self._skipped_inference_count < BODY_CONFIG.max_skipped_inferences
        ):
            self._skipped_inference_count += 1
            body = self._fit_body(frame.volume, self._detection, _insert_head_keypoints(static, head), head)
        else:
            self._static_inference_count += static.is_body_static
            body = self._update_from_detection(frame, static, head)
        frame.timer.record_stage("body")
        return body

    def _update_from_detection(self, frame: FrameContext, static: KeypointSet, head: HeadResult) -> BodyResult:
        detection = frame.get_detection()
        detected_mm = detection.skeleton.keypoints_mm
        calibration = self._manifest.confidence_calibration
        is_other_twin = head.has_twins and head.is_valid and not detection.matches_brain_position(head.brain_mm)
        if is_other_twin or not (head.is_valid or is_fetus_present(detection.skeleton, calibration)):
            keypoints = KeypointSet.from_detection(detected_mm, np.zeros_like(detection.confidence))
        else:
            detected = KeypointSet.from_detection(detected_mm, detection.confidence)
            keypoints = self._stabilizer.merge_detection(frame.normalized_image, static, detected)
        keypoints = _insert_head_keypoints(_refine_moved_keypoints(frame, keypoints, head), head)
        body = self._fit_body(frame.volume, detection, keypoints, head)

        if body.estimate is None:
            self._reset_keypoints(EMPTY_PRIOR)
        elif head.cause == "other_twin" and head.heads_mm is not None:
            self.select_twin(head.heads_mm[0])
        else:
            # Store the confidence from before the fit, so that the residual penalty does not compound across
            # volumes. Keep the penalized value only where it is at most MIN_DETECTION_CONFIDENCE.
            penalized = body.estimate.confidence
            confidence = np.where(penalized > MIN_DETECTION_CONFIDENCE, keypoints.confidence, penalized)
            stored = KeypointSet(body.estimate.keypoints_mm, confidence, keypoints.is_static)
            self._stabilizer.store_templates(frame.normalized_image, stored)
            self._detection = None if is_other_twin else detection
            self._skipped_inference_count = 0
        return body

    def _fit_body(
        self, volume: Volume, detection: KeypointDetection, keypoints: KeypointSet, head: HeadResult
    ) -> BodyResult:
        """Fit the SMPL model to `keypoints`, validate the trunk, and update `prior`."""
        weights = keypoints.confidence * (keypoints.confidence > MIN_DETECTION_CONFIDENCE)
        fit = self._fitter.fit_keypoints(keypoints.keypoints_mm, weights)
        if fit is None:  # a valid head has three keypoints, so the head is invalid here
            return BodyResult(detection.mask_logits, None, "no_fetus" if head.cause == "not_found" else head.cause)

        confidence = downweight_by_fit_residual(keypoints.confidence, fit, self._manifest.confidence_calibration)
        if head.is_valid:  # the head was validated independently, so a poor body fit must not penalize it
            confidence[HEAD] = keypoints.confidence[HEAD]
        is_measured = keypoints.is_static | (confidence > MIN_DETECTION_CONFIDENCE)
        keypoints_mm = np.where(is_measured[:, None], keypoints.keypoints_mm, fit.keypoints_mm)

        trunk_invalid_cause = self._validate_trunk(volume, detection, head, keypoints_mm)
        is_trunk_weak = keypoints.confidence[TRUNK].min() < MIN_REPORTING_CONFIDENCE
        if is_trunk_weak or confidence[TRUNK].min() <= MIN_DETECTION_CONFIDENCE:
            trunk_invalid_cause = trunk_invalid_cause or "evidence_disagrees"
        self.prior = TemporalPrior(
            keypoints_mm,
            confidence,
            head_valid=head.is_valid,
            trunk_valid=trunk_invalid_cause is None,
            head_scale=head.head_scale if head.is_valid else self.prior.head_scale,
            weeks=detection.skeleton.weeks,
            input_shape=detection.input_shape,
            consecutive_crop_count=detection.consecutive_crop_count,
            # Only a static body accumulates evidence. In a moving one, varying the reflection would only add jitter.
            reflection_index=self._static_inference_count + 1 if keypoints.is_body_static else 0,
        )
        return BodyResult(detection.mask_logits, BodyEstimate(keypoints_mm, confidence, fit.smpl), trunk_invalid_cause)

    def _validate_trunk(
        self, volume: Volume, detection: KeypointDetection, head: HeadResult, keypoints_mm: np.ndarray
    ) -> Cause | None:
        """Return the cause for which the trunk is invalid, or None."""
        if range_cause := self._manifest.check_supported_range(volume):
            return range_cause
        if head.cause in ("two_heads", "other_fetus"):
            return head.cause
        belongs_to_head = head.is_valid and detection.matches_brain_position(head.brain_mm)
        if (detection.has_second_head or head.has_twins) and not belongs_to_head:
            return "other_twin"
        return detection.trunk_invalid_cause if volume.contains_points(keypoints_mm[TRUNK]).all() else "out_of_view"


def _refine_moved_keypoints(frame: FrameContext, keypoints: KeypointSet, head: HeadResult) -> KeypointSet:
    """Return `keypoints` after refinement of those whose position comes from the detection in `frame`."""
    is_required = ~keypoints.is_static & (keypoints.confidence > MIN_DETECTION_CONFIDENCE)
    is_required[HEAD] &= not head.is_valid
    refined_mm = frame.get_refined_keypoints_mm(np.flatnonzero(is_required).tolist())
    return keypoints._replace(keypoints_mm=np.where(is_required[:, None], refined_mm, keypoints.keypoints_mm))


def _insert_head_keypoints(keypoints: KeypointSet, head: HeadResult) -> KeypointSet:
    """Return `keypoints` with the brain and eyes of `head` if it is valid, since registration is more precise."""
    if not head.is_valid:
        return keypoints
    keypoints_mm, confidence = keypoints.keypoints_mm.copy(), keypoints.confidence.copy()
    keypoints_mm[HEAD] = head.keypoints_mm
    confidence[HEAD] = np.maximum(confidence[HEAD], MIN_VALID_CONFIDENCE)
    return KeypointSet(keypoints_mm, confidence, keypoints.is_static)
