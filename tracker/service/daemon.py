"""The daemon's state: the volume to track next, the series that it belongs to, and its prescription's deadline."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from threading import Lock

import numpy as np

from ...proto import Control, Error, Pose, Refused, SliceImage, Status, Volume
from ...proto.causes import format_reason
from ...proto.prescription import PrescriptionState
from ...proto.series import SeriesSequencer
from ...proto.wire import ImageMessage, Reply
from ..tracker import Tracker
from .prescription_store import PrescriptionStore, SeriesRun, StoredPrescription
from .recorder import Recorder
from .slice_dispatcher import SliceDispatcher
from .statistics import DaemonStatistics
from .timing import SeriesTimer

log = logging.getLogger(__name__)
# The causes of an invalid prescription that only the operator can remove. Each is logged when it first occurs.
_SETUP_CAUSES = "stale_geometry", "stack_missed", "other_series"


class Daemon:
    """Applies incoming volumes, commands and slice requests to a `Tracker`. It opens no socket.

    Each decision that depends on the clock is passed to the tracker as a recorded command, so that replaying a
    recording gives the same poses. Other threads may use only `slices`, `statistics` and `published_status`.
    """

    def __init__(
        self,
        tracker: Tracker,
        store: PrescriptionStore,
        publish: Callable[[Reply | Volume], None],
        recorder: Recorder | None,
        deadline_s: float | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Create a daemon that writes prescriptions to `store` and passes every outgoing message to `publish`.

        `deadline_s` overrides the deadline derived from the TR. `clock` returns monotonic time in seconds.
        """
        self.clock = clock
        self._tracker = tracker
        self._store = store
        self._publish = publish
        self._recorder = recorder
        self._deadline_override_s = deadline_s
        self._lock = Lock()
        """Makes each update of the tracker's plan, the store and the recording atomic for slice requests."""
        self.slices = SliceDispatcher(tracker.planner, store, self._lock, self._record_message)

        # State of the current series.
        self._sequencer = SeriesSequencer()
        self._series_timer = SeriesTimer(deadline_s)
        self._pending_volume: Volume | None = None
        self._arrival_times: dict[int, float] = {}
        """Arrival time by volume index, for the volumes that a prescription can still refer to."""
        self._prescription_state: PrescriptionState = "none"
        self._last_pose: Pose | None = None
        self._has_logged_ignored_image = False
        self._last_received: tuple[SeriesRun, int] | None = None
        """The run and the index of the last accepted volume. It is kept across a reset."""

        # State for status messages and the log.
        self.statistics = DaemonStatistics()
        self._skipped_since_last_pose = 0
        self._last_arrival_time: float | None = None
        self._last_deadline_s: float | None = None
        self._last_pose_status: str | None = None
        self._last_prescription_cause: str | None = None
        self._is_recorder_error_reported = False
        self.published_status = self.get_status(), clock()
        """The last status that was published, and the clock time of that."""

    def handle_volume(self, message: Volume | Error, arrived_at: float) -> None:
        """Queue the volume `message`, which arrived at the clock time `arrived_at`, for the next `step`.

        It replaces any volume that is still queued. `message` is an `Error` if it could not be decoded.
        """
        self.statistics.received_count += 1
        if isinstance(message, Error):
            self._reject_message(message)
            return
        self._check_idle_timeout(arrived_at)
        try:
            starts_series = self._sequencer.accept_volume(message)
        except Refused as error:
            self._reject_message(Error.from_exception(error, message.series, message.index))
            return
        self._skip_pending_volume()
        if starts_series:
            self._reset_series(keep_sequencer=True)
        self._update_run(message)
        self._series_timer.record_arrival(message, arrived_at)
        self._pending_volume = message
        self._arrival_times[message.index] = arrived_at
        self._last_arrival_time = arrived_at

    def handle_command(self, control: Control) -> None:
        """Track any queued volume, and then apply `control`, so that it affects only volumes received later.

        Raise `Refused` if the command cannot be applied.
        """
        if control.command == "status":
            return
        self.step()
        if control.near_mm is not None:
            self._tracker.check_twin_position(control.near_mm)
        log.info("control: %s", control.command)
        if control.command == "reset":
            self._reset_series()
        else:
            self._apply_control(control)
        if control.near_mm is not None and (pose := self._last_pose) and pose.heads_mm is not None:
            nearest_first = np.argsort(np.linalg.norm(pose.heads_mm - control.near_mm, axis=1))
            self._last_pose = replace(pose, heads_mm=pose.heads_mm[nearest_first], head_selected=True)

    def handle_slice_image(self, image: SliceImage) -> None:
        """Pair the anatomical `image` with the slice that was issued, score it, and record it."""
        if not self._tracker.planner.exam.has_issued_slices:  # as in a sequence that schedules its slices itself
            if not self._has_logged_ignored_image:
                log.info("anatomical slices are ignored until the sequence requests a slice")
            self._has_logged_ignored_image = True
            return
        try:
            with self._lock:
                self._tracker.add_slice_image(image)
                self._record_message(image)
                self.slices.refresh_progress()
        except Refused as error:
            self._publish_error(Error.from_exception(error, image.series, image.index))
        except Exception as error:  # a failure in one image must not stop the daemon during a scan
            log.exception("scoring a slice failed")
            reason = f"scoring a slice failed with {type(error).__name__}; see the daemon's log"
            self._publish_error(Error(reason, image.series, image.index, "tracking_failed"))

    def end_series(self) -> None:
        """Log the outcome of any unfinished stack. Call it when the daemon stops."""
        with self._lock:
            self._tracker.planner.exam.end_series()
        self._collect_stack_outcomes()

    def step(self) -> None:
        """Track the queued volume. If there is none, check whether the series has paused or ended."""
        volume, self._pending_volume = self._pending_volume, None
        if volume:
            self._track_volume(volume)
        else:
            self._check_idle_timeout(self.clock())

    def publish_status(self) -> None:
        """Publish a `Status` message, preceded by an `Error` the first time after the recorder has failed."""
        if self._recorder and self._recorder.failure and not self._is_recorder_error_reported:
            self._publish(Error(f"recording stopped: {self._recorder.failure}", code="recording_stopped"))
            self._is_recorder_error_reported = True
        status = self.get_status()
        self.published_status = status, self.clock()
        self._publish(status)

    def get_status(self) -> Status:
        """Return the daemon's counts, latencies, plan, prescription state and stack outcomes."""
        pose, stored = self._last_pose, self._store.latest
        return Status(
            engine=self._tracker.engine.name,
            received=self.statistics.received_count,
            tracked=self.statistics.tracked_count,
            skipped=self.statistics.skipped_count,
            refused=self.statistics.refused_count,
            last_volume_age_s=None if self._last_arrival_time is None else self.clock() - self._last_arrival_time,
            recording="off" if not self._recorder else "failed" if self._recorder.failure else "on",
            deadline_s=self._last_deadline_s,
            phantom=self._tracker.is_phantom_mode,
            plan=self._tracker.plan.description,
            slices=self._prescription_state,
            following=pose is not None,
            heads_mm=pose.heads_mm if pose else None,
            head_selected=pose is not None and pose.head_selected,
            framewise_displacement_mm=pose.framewise_displacement_mm if pose else None,
            usable_minutes=pose.usable_minutes if pose else None,
            stack=replace(stored.progress, landed=()) if stored and stored.progress else None,
            model_fingerprint=self._tracker.networks.fingerprint,
            stack_outcomes=tuple(self.statistics.stack_outcomes),
            prescription_latency=self.statistics.prescription_latency.compute_percentiles(),
            pose_latency=self.statistics.pose_latency.compute_percentiles(),
        )

    def _update_run(self, volume: Volume) -> None:
        """Make the run of the accepted `volume` the current one, creating it if `volume` is the first after a reset."""
        last_run, last_index = self._last_received or (None, 0)
        if self._store.run is None:
            first_index = volume.index
            if last_run and last_run.name == volume.series and volume.index > last_index:
                first_index = last_run.first_index  # a reset does not change how the scanner numbers its volumes
            self._store.run = SeriesRun(volume.series, first_index)
        self._last_received = self._store.run, volume.index

    def _reset_series(self, *, keep_sequencer: bool = False) -> None:
        """End the current series. Pass `keep_sequencer` if the sequencer has already accepted the next series."""
        self._apply_control(Control("reset"))
        self._has_logged_ignored_image = False
        self._series_timer = SeriesTimer(self._deadline_override_s)
        if not keep_sequencer:
            self._sequencer = SeriesSequencer()

    def _apply_control(self, control: Control) -> None:
        """Pass `control` to the tracker, record it, and withdraw the stored prescription if it is now obsolete."""
        with self._lock:
            self._tracker.apply_control(control)
            self._record_message(control)
            if control.command != "reference":
                self._store.set_latest(None)
                self._prescription_state = "none"
            if control.command in ("reset", "follow"):  # both restart the slice serials
                self._store.run = None
            if control.command == "reset":
                self._last_pose = None
        self._collect_stack_outcomes()

    def _collect_stack_outcomes(self) -> None:
        """Count and log the stacks that have ended. The log omits their names, which are a sender's text."""
        outcomes = self._tracker.planner.stack_outcomes
        while outcomes:
            outcome = outcomes.popleft()
            self.statistics.record_outcome(outcome)
            log.log(
                logging.INFO if outcome.outcome == "complete" else logging.WARNING,
                "stack %d is %s: %d of %d slices accepted, from %d acquired",
                *(outcome.stack_serial, outcome.outcome, outcome.accepted, outcome.planned, outcome.acquired),
            )

    def _check_idle_timeout(self, now: float) -> None:
        """End the series, or mark it as paused, if no volume has been accepted for long enough at the time `now`."""
        if self._series_timer.has_ended(now):
            log.info("the series has ended: no volume arrived within the idle timeout")
            self._skip_pending_volume()
            self._reset_series()
        elif self._series_timer.has_paused(now):
            self._sequencer.mark_paused()

    def _skip_pending_volume(self) -> None:
        """Discard the queued volume, if there is one, and count and record it as skipped."""
        if self._pending_volume:
            self.statistics.skipped_count += 1
            self._skipped_since_last_pose += 1
            self._record_message(self._pending_volume, skipped=True)
            self._pending_volume = None

    def _track_volume(self, volume: Volume) -> None:
        """Track `volume`: store its prescription as soon as it is known, and publish the complete pose afterwards."""
        stored = None
        try:
            with self._lock:
                head_stage = self._tracker.prescribe(volume, lambda: self._hold_prescription(volume))
                stored = self._store_prescription(head_stage.pose, volume)
                self._record_message(volume)
            time.sleep(0)  # release the GIL, so that a waiting pull request is served before the body is tracked
            pose = self._tracker.complete_pose(head_stage).pose
            self._publish_pose(pose, stored, head_stage.frame.volume)
            self._tracker.run_deferred_updates()
        except Exception as error:  # a failure in one volume must not stop the daemon during a scan
            log.exception("tracking failed")
            if stored is None:
                self._record_message(volume, skipped=True)
            self._apply_control(Control("reset"))
            reason = f"tracking failed with {type(error).__name__}; see the daemon's log"
            self._reject_message(Error(reason, volume.series, volume.index, "tracking_failed"))

    def _publish_pose(self, pose: Pose, stored: StoredPrescription, corrected_volume: Volume) -> None:
        """Publish, record and count `pose`. `corrected_volume` has the geometry to which it refers."""
        now = self.clock()
        pose = replace(
            self._apply_deadline(pose, now - stored.measured_at),
            skipped=self._skipped_since_last_pose,
            requested_index=self._store.requested_index,
            latency_ms=1000 * (now - stored.arrived_at),
            deadline_s=stored.deadline_s,
        )
        self._arrival_times = {index: self._arrival_times[index] for index in self._tracker.planner.measured_indices}
        self._prescription_state = pose.prescription.state
        self._last_pose = pose
        self._publish(pose)
        self.statistics.pose_latency.record_latency(now - stored.arrived_at)
        self._publish(corrected_volume)
        self._record_message(pose)
        self._log_pose(pose)
        self._collect_stack_outcomes()
        self.statistics.tracked_count += 1
        self._skipped_since_last_pose = 0

    def _hold_prescription(self, volume: Volume) -> None:
        """Answer the requests for `volume` with the previous prescription, so that they do not wait for a search.

        After an invalid volume they do wait, because only the search's result can bring the head back into view.
        """
        latest = self._store.latest
        if latest and latest.pose.prescription.valid:
            held = replace(
                latest.pose.prescription,
                valid=False,
                state="held",
                cause="not_registered",
                reason=format_reason("not_registered"),
                displacement_mm=None,
                navigator_centre_lps_mm=None,
                navigator_centre_device_mm=None,
            )
            pose = replace(latest.pose, index=volume.index, starts_series=False, prescription=held)
            self._store.set_latest(replace(latest, pose=pose, arrived_at=self._arrival_times[volume.index]))
            time.sleep(0)  # release the GIL

    def _store_prescription(self, pose: Pose, volume: Volume) -> StoredPrescription:
        """Make the prescription of `pose`, the result for `volume`, available to pull requests, and return it."""
        deadline_s = self._last_deadline_s = self._series_timer.deadline_s
        measured_index = pose.index if pose.prescription.index is None else pose.prescription.index
        measured_at = self._arrival_times[measured_index]
        pose = self._apply_deadline(pose, self.clock() - measured_at)
        planner = self._tracker.planner
        stored = StoredPrescription(
            pose=pose,
            run=self._store.run or SeriesRun(volume.series, volume.index),
            plan=planner.plan,
            stack_plan=planner.exam.get_stack_plan(),
            progress=pose.stack,
            reference_index=planner.reference_index,
            isocentre_lps_mm=volume.isocentre_lps_mm,
            arrived_at=self._arrival_times[volume.index],
            measured_at=measured_at,
            deadline_s=deadline_s,
        )
        self._store.set_latest(stored)
        self.statistics.prescription_latency.record_latency(self.clock() - stored.arrived_at)
        return stored

    def _apply_deadline(self, pose: Pose, age_s: float) -> Pose:
        """Return `pose`, with a valid prescription marked as late if its age `age_s` exceeds the deadline."""
        deadline_s = self._series_timer.deadline_s
        if not pose.prescription.valid or age_s <= deadline_s:
            return pose
        reason = f"the prescription missed the deadline of {deadline_s:g} s"
        late = replace(pose.prescription, valid=False, state="late", reason=reason, cause="too_late")
        return replace(pose, prescription=late)

    def _log_pose(self, pose: Pose) -> None:
        """Log `pose` if it starts a series, changes the tracking status, is late, or shows a fault of the set-up."""
        if pose.starts_series:
            log.info("a new series starts at volume %d: %s", pose.index, pose.status)
        elif pose.status != self._last_pose_status:
            log.info("volume %d: %s", pose.index, pose.status)
        self._last_pose_status = pose.status
        cause = pose.prescription.cause
        if cause == "too_late" or (cause in _SETUP_CAUSES and cause != self._last_prescription_cause):
            log.warning("volume %d: %s", pose.index, pose.prescription.reason)
        self._last_prescription_cause = cause

    def _reject_message(self, error: Error) -> None:
        """Count a refused volume, and record, publish and log its `error`."""
        self.statistics.refused_count += 1
        self._record_message(error)
        self._publish_error(error)

    def _publish_error(self, error: Error) -> None:
        """Publish and log `error`. The log omits the series name, which can identify a patient."""
        self._publish(error)
        log.warning("refused: %s", error.reason)

    def _record_message(self, message: ImageMessage | Control | Pose | Error, **extra_fields: bool) -> None:
        if self._recorder:
            self._recorder.record_message(message, **extra_fields)
