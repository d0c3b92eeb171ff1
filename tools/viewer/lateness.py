"""The latency and the deadline of a pose, from which the pages show whether its prescription was late."""

from dataclasses import replace

from ...proto import Pose


def get_latency_ms(pose: Pose) -> float | None:
    """Return the daemon's latency for `pose`, which includes the time in the queue, or else the tracker's, or None."""
    if pose.head.cause == "no_image":  # the timing of `fit` covers no image processing
        return None
    return pose.timing_ms.get("total") if pose.latency_ms is None else pose.latency_ms


def is_late(pose: Pose) -> bool:
    """Return whether the prescription of `pose` missed its deadline."""
    return pose.prescription.state == "late"


def apply_deadline(pose: Pose, deadline_s: float | None) -> Pose:
    """Return `pose` as a daemon with the deadline `deadline_s` would have published it. None returns it unchanged.

    As in the daemon, only a prescription that is otherwise valid can be late. A late pose of release 0.2.0 stays late,
    because its time in the queue is unknown.
    """
    if deadline_s is None:
        return pose
    prescription, latency_ms = pose.prescription, get_latency_ms(pose)
    if latency_ms is not None and (prescription.valid or (is_late(pose) and pose.latency_ms is not None)):
        if latency_ms > 1000 * deadline_s:
            reason = f"the prescription missed the deadline of {deadline_s:g} s"
            prescription = replace(prescription, valid=False, state="late", reason=reason, cause="too_late")
        else:
            prescription = replace(prescription, valid=True, state="fresh", reason=None, cause=None)
    return replace(pose, prescription=prescription, deadline_s=deadline_s)
