"""Keypoint detection in one volume: in a crop around the previous pose while tracking, otherwise in the full FOV."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...engines import Engine
from ...proto import KEYPOINTS, Volume
from ...proto.causes import Cause
from ...proto.keypoints import BRAIN
from ..body.growth import REFERENCE_WEEKS, compute_growth_scales
from ..body.model import BodyModel
from ..image.image import Image
from ..image.network_grid import (
    compute_max_scale_factor,
    compute_scale_factor,
    crop_network_input,
    reflect_network_input,
    resample_network_input,
)
from ..manifest import DEFAULT_CALIBRATION, ConfidenceCalibration
from ..timer import StageTimer
from .brain_peaks import BrainPeak, find_brain_peaks, suppress_ghost_peaks
from .confidence import MIN_VALID_CONFIDENCE
from .config import KEYPOINT_CONFIG
from .limbs import trace_limbs
from .network_outputs import NetworkOutputs, run_keypoint_network
from .skeleton import CANDIDATE_AGES_WEEKS, Skeleton, SkeletonFinder
from .validation import are_head_landmarks_valid, compute_confidence, detect_second_head, validate_trunk


@dataclass(frozen=True, eq=False)
class KeypointDetection:
    """The skeleton detected in one volume, with the results of its validation."""

    skeleton: Skeleton
    confidence: np.ndarray
    """(16,) probability that each keypoint is within 10 mm."""
    brain_peaks: list[BrainPeak]
    """All head candidates, by descending mass."""
    are_eyes_reliable: bool
    """True if the brain and eye keypoints alone define a reliable head pose."""
    has_second_head: bool
    """True if there is a second head and the skeleton's head does not continue a valid previous head."""
    trunk_invalid_cause: Cause | None
    """None if the trunk keypoints are valid."""
    scale_factor: float
    """The factor by which the network input was upsampled relative to the 3 mm grid."""
    input_shape: tuple[int, ...]
    """The shape of the network input, in voxels."""
    mask_logits: Image
    """The logits of the fetal body mask."""
    consecutive_crop_count: int = 0
    """The number of cropped detections since the last valid trunk or full-FOV detection."""

    def matches_brain_position(self, brain_mm: np.ndarray) -> bool:
        """Return True if the skeleton's brain is near the (3,) LPS position `brain_mm`, and so is not a twin's."""
        return _is_same_head(self.skeleton.keypoints_mm[BRAIN], brain_mm)


@dataclass(frozen=True, eq=False)
class TemporalPrior:
    """The results from the previous volume that guide detection in the next."""

    keypoints_mm: np.ndarray
    """(16, 3) LPS positions."""
    confidence: np.ndarray
    """(16,) confidences, which weight the temporal prior of each keypoint."""
    head_valid: bool = False
    trunk_valid: bool = False
    head_scale: float | None = None
    """Head size relative to 30 weeks; None until it has been measured."""
    weeks: float = REFERENCE_WEEKS
    """The gestational age whose bone lengths fitted best."""
    input_shape: tuple[int, ...] = (0, 0, 0)
    consecutive_crop_count: int = 0
    reflection_index: int = 0
    """Selects the reflection of the next crop. It is 0, for none, unless the body is static."""


EMPTY_PRIOR = TemporalPrior(np.zeros((len(KEYPOINTS), 3)), np.zeros(len(KEYPOINTS)))
"""The prior for the first volume of a fetus."""


def create_brain_prior(brain_mm: np.ndarray) -> TemporalPrior:
    """Return a prior that favours the fetus whose brain is at the (3,) LPS position `brain_mm`."""
    confidence = np.zeros(len(KEYPOINTS))
    confidence[BRAIN] = 1
    return TemporalPrior(np.tile(brain_mm, (len(KEYPOINTS), 1)), confidence)


class KeypointDetector:
    """Runs the keypoint network on `engine` and decodes its outputs. It keeps no state between volumes.

    `body` supplies the bone length priors, and `calibration` comes from the manifest of the network's model.
    `tracking_engine`, if given, processes the crops. `planned_crop_sides` is described in `Networks`.
    """

    def __init__(
        self,
        engine: Engine,
        body: BodyModel,
        calibration: ConfidenceCalibration = DEFAULT_CALIBRATION,
        tracking_engine: Engine | None = None,
        planned_crop_sides: Sequence[int] = (),
    ) -> None:
        self._engine = engine
        self._tracking_engine = tracking_engine or engine
        self._planned_crop_sides = planned_crop_sides
        self._body = body
        self._calibration = calibration
        self._skeleton_finder = SkeletonFinder(body)

    def detect_keypoints(
        self, volume: Volume, normalized_image: Image, prior: TemporalPrior, timer: StageTimer
    ) -> KeypointDetection:
        """Detect the keypoints in `normalized_image`, the bias-corrected `volume`, and record stage times in `timer`.

        If `prior` has a valid head, a crop around its keypoints is tried before the full field of view.
        """
        weeks = np.clip(volume.gestational_weeks or REFERENCE_WEEKS, CANDIDATE_AGES_WEEKS[0], CANDIDATE_AGES_WEEKS[-1])
        head_scale = prior.head_scale or compute_growth_scales(weeks).head
        is_below_crop_limit = prior.consecutive_crop_count < KEYPOINT_CONFIG.max_crops_without_trunk
        if prior.head_valid and (prior.trunk_valid or is_below_crop_limit):
            detection = self._detect_in_crop(normalized_image, head_scale, prior, timer)
            if detection is not None:
                return detection
        return self.detect_at_scale(volume, normalized_image, head_scale, prior, timer)

    def detect_at_scale(
        self, volume: Volume, normalized_image: Image, head_scale: float, prior: TemporalPrior, timer: StageTimer
    ) -> KeypointDetection:
        """Detect the keypoints in the full field of view, upsampled to suit `head_scale` (1 at 30 weeks).

        The other parameters are those of `detect_keypoints`.
        """
        scale_factor = _select_scale_factor(normalized_image, head_scale)
        network_input = resample_network_input(normalized_image, scale_factor)
        outputs = run_keypoint_network(self._engine, network_input, timer)
        suppress_ghost_peaks(outputs, volume)
        # A fetus can be small or large for its stated gestational age, so the other ages are also tried.
        stated_weeks = volume.gestational_weeks
        ages_weeks = [stated_weeks, *CANDIDATE_AGES_WEEKS] if stated_weeks else CANDIDATE_AGES_WEEKS
        return self._decode_outputs(outputs, network_input, scale_factor, ages_weeks, prior, timer)

    def _detect_in_crop(
        self, normalized_image: Image, head_scale: float, prior: TemporalPrior, timer: StageTimer
    ) -> KeypointDetection | None:
        """Detect around the keypoints of `prior`. Return None if low confidence suggests the fetus left the crop."""
        scale_factor = _select_scale_factor(normalized_image, head_scale)
        margin_mm = KEYPOINT_CONFIG.crop_margin_mm
        crop = crop_network_input(
            normalized_image, prior.keypoints_mm, margin_mm, prior.input_shape, scale_factor, self._planned_crop_sides
        )
        # The network's errors differ between reflections, so the stabilizer gets new evidence from a static image.
        crop = reflect_network_input(crop, prior.reflection_index)
        outputs = run_keypoint_network(self._tracking_engine, crop, timer)
        detection = self._decode_outputs(outputs, crop, scale_factor, [prior.weeks], prior, timer)
        confidence_loss = prior.confidence.sum() - detection.confidence.sum()
        if detection.confidence[BRAIN] > MIN_VALID_CONFIDENCE and confidence_loss < KEYPOINT_CONFIG.max_confidence_loss:
            crop_count = 0 if prior.trunk_valid else prior.consecutive_crop_count + 1
            return replace(detection, consecutive_crop_count=crop_count)
        return None

    def _decode_outputs(
        self,
        outputs: NetworkOutputs,
        network_input: Image,
        scale_factor: float,
        ages_weeks: Sequence[float],
        prior: TemporalPrior,
        timer: StageTimer,
    ) -> KeypointDetection:
        """Solve the MRF, trace the limbs and validate the result. The stage names are keys of `timing_ms`."""
        skeleton = self._skeleton_finder.find_skeleton(outputs, ages_weeks, prior.keypoints_mm, prior.confidence)
        timer.record_stage("belief")

        confidence = compute_confidence(skeleton, self._calibration)
        bone_mean_mm, bone_sd_mm = self._skeleton_finder.compute_bone_priors(skeleton.weeks)
        trace_limbs(
            outputs,
            skeleton.keypoints_mm,
            confidence,
            bone_mean_mm,
            bone_sd_mm,
            prior.keypoints_mm,
            prior.confidence,
            self._calibration,
        )
        timer.record_stage("limbs")

        is_tracked_head = prior.head_valid and _is_same_head(skeleton.keypoints_mm[BRAIN], prior.keypoints_mm[BRAIN])
        detection = KeypointDetection(
            skeleton=skeleton,
            confidence=confidence,
            brain_peaks=find_brain_peaks(outputs),
            are_eyes_reliable=are_head_landmarks_valid(skeleton, confidence, outputs, self._body),
            has_second_head=not is_tracked_head and detect_second_head(skeleton, outputs),
            trunk_invalid_cause=validate_trunk(skeleton, confidence, outputs),
            scale_factor=scale_factor,
            input_shape=network_input.data.shape,
            mask_logits=outputs.mask_logits,
        )
        timer.record_stage("judge")
        return detection


def _is_same_head(first_brain_mm: np.ndarray, second_brain_mm: np.ndarray) -> bool:
    return bool(np.linalg.norm(first_brain_mm - second_brain_mm) < KEYPOINT_CONFIG.same_head_mm)


def _select_scale_factor(image: Image, head_scale: float) -> float:
    scale_factor = compute_scale_factor(head_scale)
    return min(scale_factor, compute_max_scale_factor(image)) if scale_factor > 1 else scale_factor
