"""The `pose`, `error` and `status` messages, which the daemon publishes."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from .causes import Cause, CauseField, format_reason
from .errors import ErrorCodeField, Refused
from .keypoints import KEYPOINTS
from .prescription import Prescription, PrescriptionState
from .stack import StackOutcome, StackProgress
from .validation import Matrix3x3, Matrix4x4, Points, Vector, Vector3


@dataclass(frozen=True, eq=False)
class Part:
    """The rigid pose of the head or the trunk. A sequence may use it only if `valid` is true."""

    valid: bool = False
    lps_from_part: Matrix4x4 | None = None
    sd_mm: float | None = None
    """The predicted root-mean-square error of the position."""
    sd_deg: float | None = None
    """The predicted root-mean-square error of the orientation."""
    cause: CauseField | None = None
    """The stable code for why the pose is invalid."""
    reason: str | None = None
    """The human-readable form of `cause`."""

    def invalidate(self, cause: Cause, name: Literal["head", "trunk"]) -> Part:
        """Return a copy that is marked invalid because of `cause`. `name` is the anatomy that `reason` mentions."""
        return replace(self, valid=False, cause=cause, reason=format_reason(cause, name))


@dataclass(frozen=True)
class HeadMotion:
    """Registration details of a valid head pose."""

    reference_index: int
    """The index of the reference volume."""
    registered: bool = False
    """False for a reference volume that was not registered to an earlier one."""
    within_volume_mm: float | None = None
    """The head's translation between the early and the late slices or, without slice times, the odd and the even."""
    within_volume_deg: float | None = None
    """The head's rotation between the same two groups of slices."""
    old_from_new: Matrix4x4 | None = field(default=None, compare=False)
    """Only in a volume that became the reference: maps the head's new coordinate frame to the previous one."""


@dataclass(frozen=True, eq=False)
class Smpl:
    """SMPL parameters. Applied to the body model, they give the surface mesh in LPS, in metres."""

    global_orient: Vector3
    """The root rotation, as an axis-angle vector in radians."""
    body_pose: Vector
    """The (69,) axis-angle rotations of the other 23 joints."""
    transl: Vector3
    """The translation in metres."""
    betas: Vector
    """The shape coefficients."""


@dataclass(frozen=True, eq=False)
class Pose:
    """The tracking result for one volume."""

    series: str
    index: int
    status: Literal["tracking", "uncertain", "lost"]
    """It is "tracking" if the head is valid, "lost" if no fetus was detected, and otherwise "uncertain"."""
    keypoints: dict[str, Vector3 | None]
    """LPS positions in mm by name. An undetected keypoint is estimated by the body model; all are None when lost."""
    confidence: dict[str, float]
    """For each keypoint, the estimated probability that its error is at most 10 mm."""
    head: Part = Part()
    trunk: Part = Part()
    smpl: Smpl | None = None
    head_motion: HeadMotion | None = None
    prescription: Prescription = field(default_factory=Prescription)
    timing_ms: dict[str, float] = field(default_factory=dict)
    """The processing time of each stage, and their total."""
    skipped: int = 0
    """The number of volumes skipped since the previous pose."""
    starts_series: bool = False
    """True if the tracker was reset before this volume, which `series` and `index` alone may not reveal."""
    heads_mm: Points | None = None
    """After two heads have been detected: the last LPS position of each brain, with the tracked one first."""
    stack: StackProgress | None = None
    """The progress of slice-by-slice acquisition, after the sequence has requested its first slice."""
    view_centre_mm: Vector3 | None = None
    """The LPS centre of the volume's field of view."""
    phantom: bool = False
    """True if `head` is the pose of a phantom, in which case fetal detection did not run."""
    time_s: float | None = None
    """The time since the first pose of the series, from the volumes' `acquired_s` or else from their TR."""
    tr_s: float | None = None
    """Copied from the volume."""
    gestational_weeks: float | None = None
    """Copied from the volume."""
    body_fingerprint: str | None = None
    """Identifies the body model to which `smpl` applies."""
    volume_fingerprint: int | None = None
    """The volume's `fingerprint`. It matches a pose to its image even if a series name and index are reused."""
    framewise_displacement_mm: float | None = None
    """Power's framewise displacement since the previous valid head pose, or None if there is no pair to compare."""
    usable: bool = False
    """True if the head is valid and its motion is within the limits in `proto.motion`."""
    usable_minutes: float | None = None
    """The scan time of the usable volumes of the series so far. It is None without a TR or acquisition times."""
    view_axes: Matrix3x3 | None = None
    """The unit LPS directions of the volume's i, j and k axes, as columns."""
    requested_index: int | None = None
    """The index in the last pull request that named one before the daemon published this pose."""
    latency_ms: float | None = None
    """The time from the volume's arrival until this pose was complete. It is None in a replay."""
    deadline_s: float | None = None
    """The latency above which the prescription is late. It is None in a replay."""
    head_selected: bool = False
    """True once a head has been tracked or selected, so that the first row of `heads_mm` is the tracked one."""


@dataclass(frozen=True)
class Error:
    """The daemon's reply to a rejected message, or its report of a failure."""

    reason: str
    series: str | None = None
    index: int | None = None
    code: ErrorCodeField | None = None
    """The stable code for `reason`. It is None only in messages from releases up to 0.2.0."""

    @classmethod
    def from_exception(cls, exception: Refused, series: str | None = None, index: int | None = None) -> Error:
        """Return the error that reports `exception` for the message with the given `series` and `index`."""
        return cls(str(exception), series, index, exception.code)


@dataclass(frozen=True)
class Latency:
    """Percentiles of the time from the arrival of a volume to a result, over the most recent volumes."""

    count: int
    """The number of volumes in the sample."""
    p50_ms: float
    p95_ms: float
    p99_ms: float
    max_ms: float


@dataclass(frozen=True)
class Status:
    """The daemon's state. It is published every second after warm-up, and after each command."""

    engine: str
    """The name of the inference engine."""
    received: int
    """This and the next three fields count volumes since the daemon started."""
    tracked: int
    skipped: int
    refused: int
    last_volume_age_s: float | None
    recording: Literal["off", "on", "failed"] = "off"
    deadline_s: float | None = None
    """The prescription deadline of the last volume."""
    phantom: bool = False
    plan: str | None = None
    """The `description` of the active plan."""
    slices: PrescriptionState | None = None
    """The prescription's state when the last pose was published, or "none" after a reset or a new plan."""
    following: bool = True
    """False from a reset until the next pose."""
    heads_mm: Points | None = field(default=None, compare=False)
    """This and the next four fields are those of the last pose, until a reset or a `follow` command."""
    head_selected: bool = False
    framewise_displacement_mm: float | None = None
    usable_minutes: float | None = None
    stack: StackProgress | None = field(default=None, compare=False)
    """Its `landed` is empty. It is also None after a new plan."""
    stack_outcomes: tuple[StackOutcome, ...] = ()
    """The most recent stacks that have ended since the daemon started, oldest first."""
    prescription_latency: Latency | None = None
    """The time until a pull request can be answered."""
    pose_latency: Latency | None = None
    """The time until the complete pose is published."""
    model_fingerprint: str | None = None
    """Identifies the networks that the daemon runs."""


def get_keypoint_array(pose: Pose) -> np.ndarray:
    """Return the keypoints of `pose` as a (16, 3) array in LPS mm, in `KEYPOINTS` order, with NaN for None."""
    positions_mm = (pose.keypoints[name] for name in KEYPOINTS)
    return np.array([np.full(3, np.nan) if position_mm is None else position_mm for position_mm in positions_mm])


def get_confidence_array(pose: Pose) -> np.ndarray:
    """Return the keypoint confidences of `pose` as a (16,) array in `KEYPOINTS` order."""
    return np.array([pose.confidence[name] for name in KEYPOINTS], float)
