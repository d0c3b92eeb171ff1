"""The checks of a sequence's feedback loop, isocentre, axes, rotations and timing."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from ....proto import Geometry, Pose, Refused
from ....proto.transforms import make_affine
from .feedback_loop import (
    MIN_ROTATION_DEG,
    MIN_TRANSLATION_MM,
    compute_rotation_steps_deg,
    compute_rotation_vector_deg,
    diagnose_request_index,
    diagnose_unstable_loop,
    estimate_lag,
)

# The stages that enclose the three translations, and those that enclose the three rotations.
_TRANSLATION_STAGES = slice(0, 4)
_ROTATION_STAGES = slice(3, 7)
# Largest distance between the centred phantom and the reported isocentre.
_ISOCENTRE_TOLERANCE_MM = 8.0
# A vector counts as along an axis if it has at least this direction cosine.
_MIN_DIRECTION_COSINE = 0.9
# Largest relative difference between the sizes of a prescribed and an applied motion.
_GAIN_TOLERANCE = 0.2
# A field of view that responds with a smaller gain does not respond.
_MIN_GAIN = 0.005


class CheckResult(NamedTuple):
    """The outcome of one commissioning check."""

    name: str
    passed: bool | None
    """None if the check could not be made."""
    description: str


def run_checks(stages: list[list[Pose]]) -> Iterator[CheckResult]:
    """Yield the result of each check for `stages`, the result of `collect_poses`.

    A check is omitted if an earlier failure would make it name a false cause. Raise `Refused` if the poses cannot be
    evaluated.
    """
    if any(pose.starts_series for stage in stages[1:] for pose in stage):
        raise Refused("a new series started between the phantom positions; keep one series running throughout")
    poses = list(chain(*stages))
    fault = diagnose_unstable_loop(poses)
    yield CheckResult("feedback loop", not fault, fault or "the field of view neither oscillates nor diverges")
    if fault:
        return
    final_poses = [stage[-1] for stage in stages]
    for pose in final_poses:
        if not pose.prescription.valid:
            raise Refused(f"the phantom was not tracked at every position: {pose.prescription.reason}")

    lps_stacks = np.array([_get_stack_pose(pose.prescription.lps) for pose in final_poses])
    device_stacks = np.array([_get_stack_pose(pose.prescription.device) for pose in final_poses])
    yield from _check_image_geometry(device_stacks)
    device_from_lps = device_stacks[0, :3, :3] @ lps_stacks[0, :3, :3].T
    yield from _check_feedback(poses, final_poses, lps_stacks, device_from_lps)


def _get_stack_pose(geometry: Geometry | None) -> np.ndarray:
    """Return the (4, 4) pose of the stack in `geometry`, which is fixed to the phantom."""
    if geometry is None or geometry.centre_mm is None:
        raise Refused("device coordinates are unavailable; send patient_position and isocentre_lps_mm with each volume")
    return make_affine(np.c_[geometry.read, geometry.phase, geometry.slice], geometry.centre_mm)


def _check_image_geometry(device_stacks: np.ndarray) -> Iterator[CheckResult]:
    """Compare the phantom's poses in the images, `device_stacks` (7, 4, 4), with the operator's instructions."""
    centres_mm = device_stacks[_TRANSLATION_STAGES, :3, 3]
    description = "the phantom is at x {:+.0f}, y {:+.0f}, z {:+.0f} mm from the reported isocentre"
    is_centred = bool(np.linalg.norm(centres_mm[0]) < _ISOCENTRE_TOLERANCE_MM)
    yield CheckResult("isocentre", is_centred, description.format(*centres_mm[0]))
    template = "a phantom translation along {} appears as {}"
    axes_result = _check_axes("image axes", np.diff(centres_mm, axis=0), MIN_TRANSLATION_MM, template)
    yield axes_result
    if axes_result.passed:
        rotations_deg = compute_rotation_steps_deg(device_stacks[_ROTATION_STAGES])
        template = "a phantom rotation about {} appears as {}"
        yield _check_axes("image rotation", rotations_deg, MIN_ROTATION_DEG, template)


def _check_feedback(
    poses: list[Pose], final_poses: list[Pose], lps_stacks: np.ndarray, device_from_lps: np.ndarray
) -> Iterator[CheckResult]:
    """Compare the fields of view of all `poses` and of the stages' `final_poses` with the prescriptions.

    `lps_stacks` (7, 4, 4) are the prescribed stacks of `final_poses`, and `device_from_lps` (3, 3) is a rotation.
    """
    view_centres_mm = np.array([pose.view_centre_mm for pose in final_poses])
    shift_gain = _estimate_gain(lps_stacks[_TRANSLATION_STAGES, :3, 3], view_centres_mm[_TRANSLATION_STAGES])
    lag = estimate_lag(poses) if np.abs(shift_gain).max() >= _MIN_GAIN else None
    index_fault = diagnose_request_index(poses, lag)
    if lag is not None:
        yield _check_gain("feedback axes", shift_gain, device_from_lps, "a shift prescribed along {} is applied as {}")
        yield _check_feedback_rotation(final_poses, lps_stacks, device_from_lps)
    if index_fault:
        yield CheckResult("timing", False, index_fault)
    elif lag is None:
        description = "the field of view never moved: navigator_shift_mm is not applied, or the headers do not show it"
        yield CheckResult("feedback axes", False, description)
    elif lag == 1:
        yield CheckResult("timing", True, "each prescription is applied to the next volume")
    else:
        delay = "1 volume" if lag == 2 else f"{lag - 1} volumes"
        yield CheckResult("timing", False, f"each prescription is applied {delay} late")


def _check_feedback_rotation(
    final_poses: list[Pose], lps_stacks: np.ndarray, device_from_lps: np.ndarray
) -> CheckResult:
    """Check that the field of view rotates with the prescription. The parameters are those of `_check_feedback`."""
    view_axes = np.array([pose.view_axes for pose in final_poses])
    prescribed_deg, applied_deg = (
        np.array([compute_rotation_vector_deg(axes @ np.linalg.inv(frames[0])) for axes in frames[_ROTATION_STAGES]])
        for frames in (lps_stacks[:, :3, :3], view_axes)
    )
    if np.linalg.svdvals(np.diff(prescribed_deg, axis=0)).min() < MIN_ROTATION_DEG:
        return CheckResult("feedback rotation", None, "the phantom was not rotated about three different axes")
    gain = _estimate_gain(prescribed_deg, applied_deg)
    if np.abs(gain).max() < _MIN_GAIN:
        description = "the field of view never rotated; apply now_from_reference to the navigator to check rotations"
        return CheckResult("feedback rotation", None, description)
    return _check_gain("feedback rotation", gain, device_from_lps, "a rotation prescribed about {} is applied as {}")


def _estimate_gain(prescribed: np.ndarray, applied: np.ndarray) -> np.ndarray:
    """Return the (3, 3) matrix that maps the steps between the rows of `prescribed` (4, 3) to those of `applied`."""
    return np.linalg.pinv(np.diff(prescribed, axis=0)) @ np.diff(applied, axis=0)


def _check_gain(name: str, lps_gain: np.ndarray, device_from_lps: np.ndarray, error_template: str) -> CheckResult:
    """Check that `lps_gain` (3, 3) is the identity. Errors are described in device axes, as by `_check_axes`."""
    gain = device_from_lps @ lps_gain @ device_from_lps.T
    factors = np.linalg.norm(gain, axis=1)
    result = _check_axes(name, gain, _GAIN_TOLERANCE * factors.max(), error_template)
    if result.passed and np.abs(factors - 1).max() > _GAIN_TOLERANCE:
        description = "x, y and z are scaled by {:.2f}, {:.2f} and {:.2f}; check the units".format(*factors)
        return CheckResult(name, False, description)
    return result


def _check_axes(name: str, vectors: np.ndarray, min_length: float, error_template: str) -> CheckResult:
    """Check that the rows of `vectors` (3, 3) have at least `min_length` and point along +x, +y and +z.

    `error_template` is formatted with the expected and the measured direction of each row that does not.
    """
    errors = []
    for expected, vector in zip(("+x", "+y", "+z"), vectors, strict=True):
        measured = _describe_direction(vector, min_length)
        if measured != expected:
            errors.append(error_template.format(expected, measured))
    return CheckResult(name, not errors, "; ".join(errors) or "x, y and z have the correct directions and signs")


def _describe_direction(vector: np.ndarray, min_length: float) -> str:
    """Return the signed axis of `vector` (3,), such as "-y", or "oblique", or "near zero" below `min_length`."""
    length = np.linalg.norm(vector)
    axis = np.abs(vector).argmax()
    if length < min_length:
        return "near zero"
    if abs(vector[axis]) < _MIN_DIRECTION_COSINE * length:
        return "oblique"
    return ("+" if vector[axis] > 0 else "-") + "xyz"[axis]
