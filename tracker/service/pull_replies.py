"""Construction of the `REPLY` records of the pull protocol. Unknown floats are NaN and unknown indices are -1."""

import numpy as np

from ...proto.causes import Cause
from ...proto.pull import REPLY, REPLY_MAGIC, STACK_STATES, STATES, VERSION
from ...proto.stack import NextSlice
from .prescription_store import SeriesRun, StoredPrescription

# The fields of `HeadMotion` that a reply has.
_HEAD_MOTION_FIELDS = "registered", "within_volume_mm", "within_volume_deg"


def _build_reply_template() -> np.ndarray:
    """Return a `REPLY` record with its header set and every other value unknown."""
    reply = np.zeros((), REPLY)
    for name in REPLY.names or ():
        if REPLY[name].base.kind in "fV":  # floats, and the nested geometry records
            reply[name] = np.nan
    _set_fields(reply, magic=REPLY_MAGIC, version=VERSION, index=-1, reference_index=-1, next_slice=-1, slice_id=-1)
    return reply


def _set_fields(record: np.ndarray, **values: object) -> None:
    """Assign each of `values` that is not None to the field of the same name in the structured array `record`."""
    for name, value in values.items():
        if value is not None:
            record[name] = value


_REPLY_TEMPLATE = _build_reply_template()


def build_empty_reply(series: bytes, state: str, cause: Cause | None = None) -> np.ndarray:
    """Return a `REPLY` record for `series` with `cause` and no geometry. `state` is one of `STATES`."""
    reply = _REPLY_TEMPLATE.copy()
    _set_fields(reply, series=series, valid=state == "fresh", state=STATES.index(state), cause=cause)
    return reply


def build_reply(series: bytes, stored: StoredPrescription, state: str, now: float) -> np.ndarray:
    """Return the `REPLY` record for the prescription `stored` of `series`.

    `state` is one of `STATES`. `now` is the time in seconds on the daemon's clock, and determines `age_ms`.
    """
    pose, plan, prescription = stored.pose, stored.stack_plan, stored.pose.prescription
    reply = build_empty_reply(series, state, "too_late" if state == "expired" else prescription.cause)
    _set_fields(reply, phantom=pose.phantom)
    if prescription.lps:
        _set_fields(reply, index=prescription.index, age_ms=1000 * (now - stored.measured_at))
    if state == "expired":  # the prescription may be the last one of a run that has ended
        return reply
    _set_fields(
        reply,
        isocentre_lps_mm=stored.isocentre_lps_mm,
        thickness_mm=plan.thickness_mm,
        slice_count=plan.count,
        stack_count=len(stored.plan.stack_plans),
    )
    reply["slice_offsets_mm"][: plan.count] = plan.slice_offsets_mm
    if stored.is_recent(now):
        _add_progress(reply, stored)
    if prescription.index == pose.index:  # the uncertainty of this pose does not describe a held prescription
        part = pose.head if plan.part == "head" else pose.trunk
        _set_fields(reply, sd_mm=part.sd_mm, sd_deg=part.sd_deg)
        if pose.head_motion and plan.part == "head":
            _set_fields(reply, **{name: getattr(pose.head_motion, name) for name in _HEAD_MOTION_FIELDS})
    if prescription.lps:
        _set_fields(reply, displacement_mm=prescription.displacement_mm, reference_index=stored.reference_index)
        for axes, geometry in ("lps", prescription.lps), ("device", prescription.device):
            if geometry:
                _set_fields(reply[axes], **{name: getattr(geometry, name) for name in REPLY[axes].names or ()})
    return reply


def _add_progress(reply: np.ndarray, stored: StoredPrescription) -> None:
    """Write the next navigator's centre and the stack's progress from `stored` into the `REPLY` record `reply`."""
    prescription, progress = stored.pose.prescription, stored.progress
    _set_fields(
        reply,
        navigator_centre_lps_mm=prescription.navigator_centre_lps_mm,
        navigator_centre_device_mm=prescription.navigator_centre_device_mm,
    )
    if progress:
        stack_state = STACK_STATES.index(progress.state)
        _set_fields(reply, accepted_slices=progress.accepted, stack_state=stack_state, stack_index=progress.stack_index)


def add_next_slice(reply: np.ndarray, next_slice: NextSlice, run: SeriesRun) -> None:
    """Write `next_slice` of `run` into the `REPLY` record `reply`, which becomes invalid if no slice was issued."""
    _set_fields(reply, stack_state=STACK_STATES.index(next_slice.state), valid=next_slice.number is not None)
    if next_slice.number is not None and next_slice.serial is not None:
        _set_fields(reply, next_slice=next_slice.number, slice_id=run.first_slice_id + next_slice.serial)
        offset_mm = reply["slice_offsets_mm"][next_slice.number]
        for axes in "lps", "device":
            reply[f"next_centre_{axes}_mm"] = reply[axes]["centre_mm"] + offset_mm * reply[axes]["slice"]
