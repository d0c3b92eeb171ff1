"""The real `Daemon` without sockets and on a manual clock, so that skips and late poses do not depend on timing."""

from dataclasses import replace

from fetaltrack.proto import Error, Pose, Volume
from fetaltrack.tracker.service.daemon import Daemon
from fetaltrack.tracker.service.prescription_store import PrescriptionStore


class ScriptedDaemon:
    """Tracks copies of `volume` with `tracker`, and calls `on_message` with each published message and the time."""

    def __init__(self, tracker, volume, on_message=lambda message, now_s: None, recorder=None, deadline_s=None):
        self.now_s = 100.0
        self.poses = []
        self._volume = replace(volume, tr_s=2.0)
        self._on_message = on_message
        self._store = PrescriptionStore()
        self.daemon = Daemon(tracker, self._store, self._publish, recorder, deadline_s, lambda: self.now_s)

    def queue_volume(self, series, index, queued_s=0.1, **changes):
        """Pass the daemon a volume that arrived `queued_s` seconds ago, without tracking it."""
        self.now_s += 1 + queued_s
        self.daemon.handle_volume(replace(self._volume, series=series, index=index, **changes), self.now_s - queued_s)

    def track_volume(self, series, index, queued_s=0.1, **changes):
        """Queue a volume, track it, and publish the status."""
        self.queue_volume(series, index, queued_s, **changes)
        self.daemon.step()
        self.daemon.publish_status()

    def refuse_volume(self, series, index):
        """Pass the daemon the error of a volume that could not be decoded."""
        self.daemon.handle_volume(Error("gestational_weeks is too low", series, index, "invalid_volume"), self.now_s)

    def request_slice(self):
        """Request the next slice for the latest pose, as a sequence does."""
        self.daemon.slices.handle_request(self._store.get_latest(self.poses[-1].series), False)

    def advance_clock(self, duration_s):
        """Let `duration_s` seconds pass without a volume, and publish the status."""
        self.now_s += duration_s
        self.daemon.publish_status()

    def _publish(self, message: Pose | Volume):
        if isinstance(message, Pose):
            self.poses.append(message)
        self._on_message(message, self.now_s)
