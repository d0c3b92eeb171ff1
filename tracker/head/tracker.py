"""The head state machine: registration while the head is tracked, and detection when it is not."""

from dataclasses import replace
from enum import Enum, auto

import numpy as np

from ...proto.transforms import compute_pose_distance, make_affine
from ..frame import FrameContext
from ..manifest import Manifest
from ..registration.search import PoseSearch
from .aliasing import is_aliased_step, is_near_wrapped_edge
from .atlas import load_head_atlas
from .candidates import find_candidate
from .config import HEAD_CONFIG
from .detection import detect_heads
from .identity import has_same_asymmetry, has_same_background, is_similar_head, is_typical
from .landmark_fusion import FusedHeadPose, are_poses_consistent, fuse_with_eye_landmarks
from .multistart import MultistartResult
from .reference_store import ReferenceStore, create_reference
from .registration import is_correlated, validate_registration
from .regressor import HeadPoseRegressor, HeadPrediction
from .result import HeadResult
from .twins import TwinAssociation
from .validation import validate_detection


class HeadState(Enum):
    """What the head tracker does with the next volume."""

    NO_REFERENCE = auto()
    """Detect the head, and make the volume the reference. An earlier reference can still exist."""
    TRACKING = auto()
    """Register from the previous pose, and fall back to detection."""
    LOST = auto()
    """As in TRACKING, but the head must pass the identity test. With twins, only detection is tried."""
    AMBIGUOUS_TWINS = auto()
    """Report the positions of the heads until `select_twin` is called."""


class HeadTracker:
    """Tracks one fetal head through a series."""

    def __init__(self, regressor: HeadPoseRegressor, manifest: Manifest) -> None:
        self.state = HeadState.NO_REFERENCE
        self._regressor = regressor
        self._manifest = manifest
        self._twins = TwinAssociation(regressor)
        self._store: ReferenceStore | None = None
        self._previous = HeadPrediction(np.eye(4), 1.0)
        """The last valid pose."""
        self._previous_frame: FrameContext | None = None
        """The volume of that pose."""
        self._accepted_search: PoseSearch | None = None

    @property
    def has_target(self) -> bool:
        """Whether a head has been tracked or selected in this series."""
        return self._twins.has_target

    def select_twin(self, near_mm: np.ndarray) -> None:
        """Track the head nearest to the LPS position `near_mm`, against a new reference."""
        self._twins.select_target(near_mm)
        self._store = None
        self.state = HeadState.NO_REFERENCE

    def request_new_reference(self) -> None:
        """Make the next volume with a valid detection the reference."""
        if self.state is not HeadState.AMBIGUOUS_TWINS:
            self.state = HeadState.NO_REFERENCE

    def update_head(self, frame: FrameContext) -> HeadResult:
        """Return the head in `frame`, and advance the state."""
        if range_cause := self._manifest.check_supported_range(frame.volume):
            head = HeadResult.from_cause(range_cause)
        else:
            is_recoverable = self.state is HeadState.LOST and not self._twins.has_other_heads
            can_track = self.state is HeadState.TRACKING or is_recoverable
            head = (self._track_head(frame) if can_track else None) or self._redetect_head(frame)
        if head.is_valid:
            if self.state is not HeadState.NO_REFERENCE or head.old_from_new is not None:
                self.state = HeadState.TRACKING
            self._previous = HeadPrediction(head.lps_from_head, head.head_scale)
            self._previous_frame = frame
            self._twins.update_target(head.brain_mm, frame)
        frame.timer.record_stage("head")
        return replace(head, heads_mm=self._twins.heads_mm)

    def update_estimates(self, frame: FrameContext, head: HeadResult) -> None:
        """Update the distortion from `head` and, if the body stage ran inference on `frame`, the mean landmarks.

        Only later volumes use them, so call this after the pose has been published.
        """
        store, is_registered = self._store, head.is_valid and head.old_from_new is None
        if not (store and is_registered and self._accepted_search):
            return
        store.distortion.add_registration(self._accepted_search, frame.volume.lps_from_voxel)
        if frame.has_detection and store.landmarks.sample_count < HEAD_CONFIG.max_landmark_sample_count:
            initial = HeadPrediction(head.lps_from_head, head.head_scale)
            prediction = self._regressor.predict_pose(
                frame.normalized_image, initial, mirrored=frame.volume.index % 2 == 1
            )
            is_confident = prediction.predicted_error_deg < HEAD_CONFIG.max_predicted_error_deg
            if is_confident and are_poses_consistent(head.lps_from_head, store.convert_to_series_frame(prediction)):
                store.landmarks.add_pose(head.lps_from_head, _fuse_pose(frame, prediction))

    def _track_head(self, frame: FrameContext) -> HeadResult | None:
        """Register from the previous pose, then from rotations of it, and then from the head network's prediction.

        Return a valid head, or an invalid one that detection cannot correct: it moved within the volume, failed a
        cross-check, or is partly out of view. Otherwise return None.
        """
        store, previous = self._store, self._previous
        assert store
        best = find_candidate(store, frame, previous.lps_from_head, use_fast_path=True)
        prediction = None
        if not (self._is_continuous(best) and is_correlated(store, best)):
            prediction = self._regressor.refine_pose(frame.normalized_image, previous, iterations=2)
            best = max(best, self._register_prediction(frame, prediction), key=lambda found: found.result.correlation)
        head = self._accept_if_valid(frame, best, prediction)
        is_final = head.cause in ("moved_within_volume", "evidence_disagrees") and not self._twins.has_other_heads
        return head if head.is_valid or is_final or head.out_of_view_brain_mm is not None else None

    def _register_prediction(self, frame: FrameContext, prediction: HeadPrediction) -> PoseSearch:
        """Return the best registration around `prediction`, or from the previous orientation at its position."""
        assert self._store
        pose = self._store.convert_to_series_frame(prediction)
        previous_orientation = make_affine(self._previous.lps_from_head[:3, :3], pose[:3, 3])
        return find_candidate(self._store, frame, pose, previous_orientation)

    def _accept_if_valid(
        self, frame: FrameContext, candidate: PoseSearch, prediction: HeadPrediction | None
    ) -> HeadResult:
        """Validate `candidate`, and update the reference store if it passes every check.

        The identity test takes the head scale from `prediction`, which can be None if `candidate` is continuous.
        """
        store, volume = self._store, frame.volume
        assert store
        head, motion = validate_registration(store, volume, candidate)
        if not head.is_valid:
            return head
        if not self._is_continuous(candidate):
            if not (prediction and self._is_same_fetus(frame, candidate, prediction)):
                return HeadResult.from_cause("other_fetus")
            if is_aliased_step(volume, self._previous.brain_mm, head.brain_mm):
                return HeadResult.from_cause("out_of_view")
        self._accepted_search = candidate
        store.record_registration(volume, candidate.result.correlation, candidate.has_other_contrast)
        if motion:
            store.upgrade_image(candidate.image.source, candidate.result.lps_from_head, motion)
        return head

    def _is_same_fetus(self, frame: FrameContext, candidate: PoseSearch, prediction: HeadPrediction) -> bool:
        assert self._store and self._previous_frame
        store, pose = self._store, candidate.result.lps_from_head
        if not (is_typical(store, candidate) or is_similar_head(store, candidate, prediction)):
            return False
        earlier = self._previous_frame.normalized_image, self._previous.lps_from_head
        return has_same_background(*earlier, frame.normalized_image, pose) or has_same_asymmetry(store, candidate)

    def _is_continuous(self, candidate: PoseSearch) -> bool:
        """Return whether the head has been tracked without interruption to a pose near the previous one."""
        step_mm, step_deg = compute_pose_distance(candidate.result.lps_from_head, self._previous.lps_from_head)
        is_near = step_mm < HEAD_CONFIG.max_continuous_step_mm and step_deg < HEAD_CONFIG.max_continuous_step_deg
        return is_near and self.state is not HeadState.LOST

    def _redetect_head(self, frame: FrameContext) -> HeadResult:
        """Detect every head in the volume, select the target among them, and register it."""
        if self.state is not HeadState.NO_REFERENCE:
            frame.on_head_search()
        is_head_known = self.state in (HeadState.TRACKING, HeadState.LOST)
        heads = detect_heads(self._regressor, frame, self._previous.head_scale if is_head_known else None)
        valid_heads = [head for head in heads if not validate_detection(head, frame.get_detection(), frame.volume)]
        if not heads:
            head = HeadResult.from_cause("not_found")
        elif self._twins.has_target:
            head = self._associate_target(frame, heads, valid_heads)
        else:
            head = self._select_first_target(frame, heads, valid_heads)
        # One corrupted volume does not lose a single head, so the next volume starts from the previous pose again.
        is_transient = head.cause in ("moved_within_volume", "not_registered") and not self._twins.has_other_heads
        if self.state is HeadState.TRACKING and not is_transient:
            self.state = HeadState.LOST
        return head

    def _select_first_target(
        self, frame: FrameContext, heads: list[MultistartResult], valid_heads: list[MultistartResult]
    ) -> HeadResult:
        if frame.get_detection().has_second_head:
            # The second head need not be valid. Otherwise a later volume that shows only one would select it unasked.
            max_error_deg = HEAD_CONFIG.max_predicted_error_deg
            valid_heads = [head for head in heads if head.prediction.predicted_error_deg <= max_error_deg]
        if len(valid_heads) > 1 or self.state is HeadState.AMBIGUOUS_TWINS:
            self._twins.update_other_heads([head.prediction for head in valid_heads])
            self.state = HeadState.AMBIGUOUS_TWINS
        if self.state is HeadState.AMBIGUOUS_TWINS or frame.get_detection().has_second_head:
            return HeadResult.from_cause("two_heads")
        return self._register_detection(frame, (valid_heads or heads)[0])

    def _associate_target(
        self, frame: FrameContext, heads: list[MultistartResult], valid_heads: list[MultistartResult]
    ) -> HeadResult:
        twins = self._twins
        candidates = [head for head in heads if twins.is_target_candidate(head.prediction)]
        target = min(candidates, key=lambda head: twins.compute_target_distance_mm(head.prediction), default=None)
        twins.update_other_heads([head.prediction for head in valid_heads if head is not target])
        if target is None:
            return HeadResult.from_cause("other_twin" if valid_heads else "not_found")
        return self._register_detection(frame, target)

    def _register_detection(self, frame: FrameContext, detected: MultistartResult) -> HeadResult:
        """Register `detected` to the reference, or make it the reference.

        A valid registration compensates for an uncertain detection, but such a volume never becomes the reference.
        """
        prediction = detected.prediction
        cause = validate_detection(detected, frame.get_detection(), frame.volume)
        if cause == "no_fetus":
            return HeadResult.from_cause(cause)
        if cause == "out_of_view":
            return replace(HeadResult.from_cause(cause), out_of_view_brain_mm=prediction.brain_mm)
        head = HeadResult.from_cause("not_registered")
        if self._store:
            head = self._accept_if_valid(frame, self._register_prediction(frame, prediction), prediction)
        if cause:
            return head if head.is_valid else HeadResult.from_cause(cause)
        return self._create_reference(frame, head, prediction) if self.state is HeadState.NO_REFERENCE else head

    def _create_reference(self, frame: FrameContext, registered: HeadResult, prediction: HeadPrediction) -> HeadResult:
        """Make `frame` the reference. `registered` is its registration to an earlier one, and can be invalid."""
        fused, image = _fuse_pose(frame, prediction), frame.normalized_image
        if not registered.is_valid:
            if is_near_wrapped_edge(frame.volume, prediction.brain_mm):
                return HeadResult.from_cause("out_of_view")
            is_confident = prediction.predicted_error_deg <= HEAD_CONFIG.max_unconfirmed_error_deg
            if not (confirmed := load_head_atlas().confirm_head(image, fused, is_confident)):
                return HeadResult.from_cause("unclear")
            fused = confirmed
        calibration = self._manifest.registration_calibration
        self._store, head = create_reference(frame, registered, fused, self._store, calibration)
        return head


def _fuse_pose(frame: FrameContext, prediction: HeadPrediction) -> FusedHeadPose:
    keypoints_mm = frame.get_refined_keypoints_mm()
    return fuse_with_eye_landmarks(prediction, keypoints_mm, frame.get_detection().are_eyes_reliable)
