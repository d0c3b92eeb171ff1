"""The monitor's state: the recent poses of the tracked fetus, and the latest pose paired with its own image."""

from collections import deque
from dataclasses import replace
from threading import Lock
from typing import Any
from uuid import uuid4

import numpy as np

from ...proto import Pose, Volume
from ...proto.series import is_same_series
from ...proto.wire import Reply
from ..analysis.movement.kinematics import compute_part_displacements_mm
from ..analysis.movement.repair import repair_keypoints_mm
from ..skeletons.pose_table import build_pose_tables
from .charts import build_chart_data
from .scenes import SceneBuilder
from .status import DaemonState, build_header

_MAX_CHARTED_POSES = 120
_MAX_BUFFERED_VOLUMES = 3
_IMAGE_TIMEOUT_S = 1.0  # after this time, a pose is displayed without its image


class MonitorState:
    """Accumulates a daemon's messages, and builds the page's state from them. Its public methods are thread-safe."""

    def __init__(self, scene_builder: SceneBuilder) -> None:
        """Create an empty state whose scenes `scene_builder` builds."""
        self._scene_builder = scene_builder
        self._lock = Lock()
        self._daemon = DaemonState()
        self._volumes: deque[Volume] = deque(maxlen=_MAX_BUFFERED_VOLUMES)
        self._poses: deque[Pose] = deque(maxlen=_MAX_CHARTED_POSES)
        self._displayed: tuple[Pose, Volume | None] | None = None
        self._image_wait_start_s: float | None = None
        self._subject_id = uuid4().hex  # changes with the fetus
        self._scene_id = uuid4().hex  # changes with `_displayed`

    def handle_messages(self, reply: Reply | None, volume: Volume | None, now_s: float) -> None:
        """Process the `reply` and the `volume` that were received at the monotonic time `now_s`. Either may be None."""
        with self._lock:
            if reply:
                self._handle_reply(reply, now_s)
            if volume:
                self._volumes.append(volume)
            self._update_displayed_pose(now_s)

    def handle_handshake_failure(self, now_s: float) -> None:
        """Record that the daemon rejected the monitor's connection at the monotonic time `now_s`."""
        with self._lock:
            self._daemon.handshake_failure_time_s = now_s

    def build_page_state(self, drawn_revision: str, now_s: float) -> dict[str, Any]:
        """Return the state at the monotonic time `now_s`, as JSON-serializable data for monitor.js.

        The scene and the charts are omitted if `drawn_revision`, the revision that the page last drew, is current.
        """
        with self._lock:
            daemon = self._daemon
            latest_pose = daemon.pose
            displayed = None if daemon.is_input_refused(now_s) else self._displayed
            # A `follow` command changes the order of the heads before the next volume.
            heads = latest_pose and (np.asarray(latest_pose.heads_mm).tolist(), latest_pose.head_selected)
            state: dict[str, Any] = {
                "header": build_header(daemon, now_s),
                "isStale": not daemon.is_online(now_s) or daemon.is_pose_expired(now_s),
                "areSlicesWithdrawn": daemon.is_prescription_withdrawn,
                "revision": f"{self._scene_id}.{hash(str(heads))}" if displayed else "empty",
                "subjectId": self._subject_id,
            }
            poses = list(self._poses)
        # Building a scene is slow, so it is done outside the lock.
        if displayed and latest_pose and drawn_revision != state["revision"]:
            pose, volume = displayed
            pose = replace(pose, heads_mm=latest_pose.heads_mm, head_selected=latest_pose.head_selected)
            table = build_pose_tables(poses)[0]
            state["scene"] = self._scene_builder.build_scene(pose, volume)
            state["chartData"] = build_chart_data(table, compute_part_displacements_mm(repair_keypoints_mm(table)))
        return state

    def _handle_reply(self, reply: Reply, now_s: float) -> None:
        self._daemon.handle_reply(reply, now_s)
        pose = self._daemon.pose
        starts_series = isinstance(reply, Pose) and self._poses and not is_same_series(reply, self._poses[-1])
        if self._poses and (pose is None or starts_series):
            self._poses.clear()
            self._displayed = None
            self._subject_id = uuid4().hex
        if isinstance(reply, Pose):
            self._poses.append(reply)

    def _update_displayed_pose(self, now_s: float) -> None:
        """Display the latest pose once its image has arrived on the other socket, or after `_IMAGE_TIMEOUT_S`."""
        if not self._poses:
            return
        pose = self._poses[-1]
        volume = next((buffered for buffered in self._volumes if buffered.fingerprint == pose.volume_fingerprint), None)
        if self._displayed:
            displayed_pose, displayed_volume = self._displayed
            if displayed_pose is pose and (displayed_volume or not volume):
                return
        # The timer keeps running across poses, so that a daemon that publishes no images delays only the first pose.
        if volume:
            self._image_wait_start_s = None
        elif self._image_wait_start_s is None:
            self._image_wait_start_s = now_s
        if self._image_wait_start_s is None or now_s - self._image_wait_start_s > _IMAGE_TIMEOUT_S:
            self._displayed = pose, volume
            self._scene_id = uuid4().hex
