"""Offline tracking of a stored series, and comparison with the live poses if the series is a recording."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...proto import Control, Plan, Pose, Refused, SliceImage, Volume
from ...proto.errors import UnpairedSliceError
from ...proto.pose import get_keypoint_array
from ...tracker import Tracker, TrackingResult
from ...tracker.body.model import BodyModel
from ..io.series_reader import SeriesReader
from ..skeletons.pose_table import PoseTable, build_pose_tables
from .look_ahead import revise_from_later_volumes


class Replayer:
    """Feeds stored volumes and control messages to a tracker, in the order in which the daemon received them."""

    def __init__(
        self, tracker: Tracker, plan: Plan | None = None, body: BodyModel | None = None, *, look_ahead: bool = False
    ) -> None:
        """Replay with `tracker`. `plan` overrides all recorded slice plans, and `body` the tracker's body model.

        With `look_ahead`, later volumes revise the limbs, so each result is yielded after those have been read.
        """
        self._tracker = Tracker(tracker.networks, tracker.manifest, body) if body else tracker
        self._plan = plan
        self._look_ahead = look_ahead
        self._compared_pose_count = 0
        self._status_mismatch_count = 0
        self._max_keypoint_distances_mm: list[float] = []

    def track_series(
        self, items: Iterable[Volume | SliceImage | Control | Pose]
    ) -> Iterator[tuple[TrackingResult, Volume]]:
        """Reset the tracker, then yield the tracking result and the volume for each volume in `items`.

        Control messages are applied to the tracker. A recorded pose is compared with the replayed pose of its volume.
        """
        results = self._track_items(items)
        return revise_from_later_volumes(results, self._tracker.body) if self._look_ahead else results

    def _track_items(
        self, items: Iterable[Volume | SliceImage | Control | Pose]
    ) -> Iterator[tuple[TrackingResult, Volume]]:
        self._tracker.reset()
        self._tracker.is_phantom_mode = False
        self._tracker.plan = replace(self._plan or Plan())
        latest_pose = None
        for item in items:
            if isinstance(item, Volume):
                result = self._tracker.track_volume(item)
                latest_pose = result.pose
                yield result, item
            elif isinstance(item, SliceImage):
                with suppress(UnpairedSliceError):  # another plan or model may issue other slices than the daemon did
                    self._tracker.add_slice_image(item)
            elif isinstance(item, Control):
                is_overridden = item.plan and self._plan
                if not is_overridden:
                    self._tracker.apply_control(item)
            elif latest_pose and latest_pose.index == item.index:
                self._compare_with_recording(latest_pose, item)

    def compute_pose_tables(
        self, reader: SeriesReader, observe_result: Callable[[TrackingResult], None] | None = None
    ) -> list[PoseTable]:
        """Track all volumes of `reader` and return one table per series. Raise `Refused` if none is readable.

        `observe_result` is called with the result of each volume.
        """
        poses = []
        for result, _ in self.track_series(reader):
            poses.append(result.pose)
            if observe_result:
                observe_result(result)
        if not poses:
            raise Refused("no volume could be read")
        tables = build_pose_tables(poses, reader.unreadable_indices, reader.skipped_indices)
        return [table for table in tables if table.has_poses]

    def format_recording_comparison(self) -> str | None:
        """Return a one-line summary of the differences from the recorded poses, or None if the input had none."""
        if not self._compared_pose_count:
            return None
        median_mm, max_mm = np.percentile(self._max_keypoint_distances_mm or [0], [50, 100])
        return (
            f"compared with {self._compared_pose_count} recorded poses: {self._status_mismatch_count} differ in status;"
            f" the largest keypoint difference per pose is {median_mm:.2f} mm at the median and {max_mm:.2f} mm at most"
        )

    def _compare_with_recording(self, replayed_pose: Pose, recorded_pose: Pose) -> None:
        """Accumulate the differences in status and keypoints between two poses of the same volume."""
        self._compared_pose_count += 1
        self._status_mismatch_count += replayed_pose.status != recorded_pose.status
        if "lost" not in (replayed_pose.status, recorded_pose.status):
            differences_mm = get_keypoint_array(replayed_pose) - get_keypoint_array(recorded_pose)
            self._max_keypoint_distances_mm.append(np.linalg.norm(differences_mm, axis=1).max())
