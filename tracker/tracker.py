"""The live path: the stages that turn one volume into a slice prescription and a pose."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..engines import MAX_SYMMETRY_COUNT, Engine
from ..engines.runtimes.augmentation import TestTimeAugmentationEngine
from ..proto import Control, Plan, Pose, Refused, SliceImage, Volume
from ..proto.limits import check_slice_image, check_volume
from ..proto.series import SeriesSequencer
from ..proto.stack import NextSlice
from .body.model import BodyModel
from .body_tracker import BodyResult
from .frame import FrameContext
from .head.result import HeadResult
from .image.image import Image
from .manifest import Manifest
from .networks import Networks
from .poses import TrackingResult, build_pose
from .series import SeriesState
from .slices.planner import Planner


@dataclass(frozen=True, eq=False)
class HeadStageResult:
    """The output of `Tracker.prescribe`, which `Tracker.complete_pose` takes."""

    frame: FrameContext
    head: HeadResult
    body: BodyResult | None
    """None unless the prescription depended on the body stage."""
    pose: Pose
    """Its head and its prescription are final. It has keypoints only if `body` is set."""


class Tracker:
    """Tracks a fetus through a series of volumes.

    It opens no socket or file, and no clock affects its results, so a replay gives the poses of the live run.
    """

    def __init__(self, networks: Networks, manifest: Manifest, body: BodyModel) -> None:
        self.networks = networks
        self.manifest = manifest
        self.body = body
        self.is_phantom_mode = False
        self._body_fingerprint = body.fingerprint
        self._detector = networks.create_detector(body, manifest)
        self.planner = Planner()
        """The active plan's prescriptions and stacks."""
        self._sequencer = SeriesSequencer()
        self._series = SeriesState(networks.head, manifest, body)
        self._deferred_head_update: Callable[[], None] | None = None

    @property
    def engine(self) -> Engine:
        """The engine that runs the keypoint network."""
        return self.networks.keypoints

    @property
    def plan(self) -> Plan:
        """The active slice plan. It is kept across resets."""
        return self.planner.plan

    @plan.setter
    def plan(self, plan: Plan) -> None:
        self.planner.plan = plan

    def average_symmetries(self, symmetry_count: int) -> Tracker:
        """Return a tracker whose keypoint network is averaged over `symmetry_count` cube symmetries; itself for 1."""
        if symmetry_count == 1:
            return self
        if not 1 <= symmetry_count <= MAX_SYMMETRY_COUNT:
            raise Refused(f"symmetries must be from 1 to {MAX_SYMMETRY_COUNT}, not {symmetry_count}")
        engine = TestTimeAugmentationEngine(self.engine, symmetry_count)
        return Tracker(self.networks._replace(keypoints=engine, tracking=None), self.manifest, self.body)

    def reset(self) -> None:
        """Discard the series state, so that the next volume starts a new series whatever its name and index."""
        self._sequencer = SeriesSequencer()
        self._discard_series()

    def check_twin_position(self, near_mm: np.ndarray) -> None:
        """Raise `Refused` unless the (3,) LPS position `near_mm` of a `follow` command is near a detected head."""
        self._series.check_twin_position(near_mm)

    def apply_control(self, control: Control) -> None:
        """Apply the command `control`, which takes effect from the next volume."""
        if control.plan is not None:
            self.plan = control.plan
        elif control.near_mm is not None:
            self.run_deferred_updates()
            if self._series.head_tracker.has_target:  # the other twin needs its own reference and stack
                self.planner.reset_series()
            self._series.select_twin(control.near_mm)
        elif control.command == "reference":
            self._series.request_new_reference()
            self.planner.request_new_reference()
        elif control.command == "next_slice":
            self.planner.exam.issue_next_slice()  # a repeated request is not recorded
        elif control.command == "require_acknowledgements":
            self.planner.exam.require_acknowledgements()
        elif control.command in ("acknowledge_slice", "reject_slice"):
            self.planner.exam.confirm_slice(control.serial, control.command == "acknowledge_slice")
        elif control.command == "phantom":
            self.is_phantom_mode = True
        elif control.command == "reset":
            self.reset()

    def next_slice(self) -> NextSlice:
        """Return the slice to acquire after the latest volume, which the next pose scores. It is idempotent."""
        exam = self.planner.exam
        return exam.get_current_slice() or exam.issue_next_slice()

    def add_slice_image(self, image: SliceImage) -> None:
        """Pair the anatomical `image` with the slice that it shows, and score it. Raise `Refused` if there is none."""
        check_slice_image(image)
        self.planner.exam.add_slice_image(image, self.is_phantom_mode)

    def step(self, volume: Volume) -> Pose:
        """Return the pose in `volume`. Raise `Refused` if the volume exceeds a limit, is repeated or is late."""
        return self.track_volume(volume).pose

    def track_volume(self, volume: Volume) -> TrackingResult:
        """Return the pose in `volume` together with the segmentation masks. Raise `Refused` as `step` does."""
        return self.complete_pose(self.prescribe(volume))

    def prescribe(self, volume: Volume, on_head_search: Callable[[], None] = lambda: None) -> HeadStageResult:
        """Run the stages that the prescription for `volume` depends on. Raise `Refused` as `step` does.

        Pass the result to `complete_pose` once, before the next volume. `on_head_search` is called if a head that was
        tracked cannot be registered, before the much slower search of the full field of view.
        """
        check_volume(volume)
        series = self._accept_volume(volume)
        self.run_deferred_updates()
        volume = self.planner.correct_geometry(volume, self.is_phantom_mode)
        if series.first_volume is None:
            series.start_fetus(volume)
        frame = FrameContext(volume, series.body_tracker.prior, self._detector, self.networks.refiner, on_head_search)
        frame.start_preprocessing()
        head_tracker = series.phantom_tracker if self.is_phantom_mode else series.head_tracker
        head = head_tracker.update_head(frame)
        series.record_head(volume, head)
        # Only the body stage can distinguish a missing head (`not_found`) from a missing fetus (`no_fetus`).
        needs_body = self.plan.part == "trunk" or head.cause == "not_found"
        body = self._update_body(frame, head) if needs_body else None
        pose = self._build_pose(volume, head, body)
        pose = self.planner.prescribe_head(volume, pose, head.head_scale, head.out_of_view_brain_mm)
        if body:
            pose = self.planner.prescribe_trunk(volume, pose)
        frame.timer.record_stage("prescription")
        return HeadStageResult(frame, head, body, pose)

    def complete_pose(self, stage: HeadStageResult) -> TrackingResult:
        """Run the remaining stages on the volume of `stage`, and return the full pose with its masks."""
        frame, head, body, pose = stage.frame, stage.head, stage.body, stage.pose
        volume = frame.volume
        if body is None:
            body = self._update_body(frame, head)
            pose = replace(self._build_pose(volume, head, body), prescription=pose.prescription, stack=pose.stack)
            pose = self.planner.prescribe_trunk(volume, pose)
            frame.timer.record_stage("prescription")
        pose = replace(pose, volume_fingerprint=volume.fingerprint, timing_ms=frame.timer.get_timing_ms())
        if self.is_phantom_mode:
            return TrackingResult(pose, body.mask_logits)
        image, compute_brain_mask_logits = frame.normalized_image, None
        if head.is_valid:
            predict_brain_logits = self.networks.head.predict_brain_logits
            compute_brain_mask_logits = partial(predict_brain_logits, image, head.lps_from_head, head.head_scale)
        return TrackingResult(pose, body.mask_logits, compute_brain_mask_logits, image)

    def run_deferred_updates(self) -> None:
        """Run the work on the latest volume that only later volumes depend on. It otherwise delays the next one."""
        update_head, self._deferred_head_update = self._deferred_head_update, None
        if update_head:
            update_head()
        self.planner.header_monitor.update_evidence()

    def _update_body(self, frame: FrameContext, head: HeadResult) -> BodyResult:
        if self.is_phantom_mode:
            empty_mask = Image(np.full((1, 1, 1), -np.inf, np.float32), frame.volume.lps_from_voxel)
            return BodyResult(empty_mask, None, "no_fetus")
        self._deferred_head_update = partial(self._series.head_tracker.update_estimates, frame, head)
        return self._series.body_tracker.update_body(frame, head)

    def _build_pose(self, volume: Volume, head: HeadResult, body: BodyResult | None) -> Pose:
        pose = build_pose(volume, head, body, self.is_phantom_mode)
        return replace(
            pose,
            head_motion=pose.head_motion and replace(pose.head_motion, old_from_new=head.old_from_new),
            view_axes=volume.lps_from_voxel[:3, :3] / volume.voxel_mm,
            head_selected=self._series.head_tracker.has_target,
            starts_series=volume is self._series.first_volume,
            time_s=self._series.compute_time_s(volume),
            body_fingerprint=self._body_fingerprint,
            **self._series.motion_monitor.summary._asdict(),
        )

    def _accept_volume(self, volume: Volume) -> SeriesState:
        """Return the state of the series that `volume` belongs to, after a reset if it starts a new one."""
        had_series = self._sequencer.has_series
        if self._sequencer.accept_volume(volume) and had_series:
            self._discard_series()
        return self._series

    def _discard_series(self) -> None:
        self._deferred_head_update = None
        self.planner.reset_series()
        self._series = SeriesState(self.networks.head, self.manifest, self.body)
