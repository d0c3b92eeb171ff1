"""The slice prescription: the geometry with which the sequence should acquire its next slices."""

from dataclasses import dataclass
from typing import Literal

from .causes import CauseField
from .validation import Matrix4x4, Points, Vector3

PrescriptionState = Literal["fresh", "held", "late", "expired", "none"]
"""In order: measured in this volume; repeated from the last valid pose; computed after its deadline; requested after
its deadline; not yet available in this series."""


@dataclass(frozen=True, eq=False)
class Geometry:
    """The slice stack in one coordinate system. In device coordinates, positions are None without an isocentre."""

    read: Vector3
    """This and the next two fields are the unit read, phase-encoding and slice directions."""
    phase: Vector3
    slice: Vector3
    navigator_shift_mm: Vector3
    """The shift of the reference volume's field of view that keeps the target anatomy at the same position in it."""
    centre_mm: Vector3 | None
    """The centre of the stack."""
    slice_centres_mm: Points | None
    """The centre of each slice, in acquisition order."""
    now_from_reference: Matrix4x4 | None
    """The rigid motion of the target anatomy since the reference volume."""


@dataclass(frozen=True, eq=False)
class Prescription:
    """The geometry of the next slices, and whether a sequence may use it."""

    valid: bool = False
    """True only if `state` is "fresh"."""
    state: PrescriptionState = "none"
    reason: str | None = None
    """The human-readable form of `cause`."""
    index: int | None = None
    """The index of the volume in which the geometry was measured."""
    age_volumes: int | None = None
    """The number of volumes since that one."""
    age_s: float | None = None
    """`age_volumes` times the TR, so that it does not depend on a clock. It is None without a TR."""
    lps: Geometry | None = None
    """The geometry in patient coordinates."""
    device: Geometry | None = None
    """The geometry in device coordinates. It is None without the volume's `patient_position`."""
    thickness_mm: float | None = None
    displacement_mm: float | None = None
    """The motion since the last valid pose: the translation plus the rotation's arc length at a radius of 40 mm."""
    cause: CauseField | None = None
    """The stable code for why the prescription is invalid."""
    navigator_centre_lps_mm: Vector3 | None = None
    """The centre of the next navigator, or None to leave it unchanged. It can be set while `valid` is false."""
    navigator_centre_device_mm: Vector3 | None = None
    """The same position in device coordinates, if the volume has its patient position and isocentre."""
