"""Builds `Pose` messages from the results of the head and body stages."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ..proto import KEYPOINTS, Part, Pose, Smpl, Volume
from ..proto.causes import Cause
from ..proto.transforms import compute_lps_from_head, compute_lps_from_trunk
from .body_tracker import BodyResult
from .head.result import HeadResult
from .image.image import Image
from .keypoints.part_uncertainty import create_head_part, create_trunk_part


@dataclass(frozen=True, eq=False)
class TrackingResult:
    """A pose and the segmentation masks of its volume."""

    pose: Pose
    body_mask_logits: Image
    """Covers the region of the volume that the keypoint network processed."""
    compute_brain_mask_logits: Callable[[], Image] | None = None
    """None without a valid head. It is deferred because it runs a network that the live path does not need."""
    normalized_image: Image | None = None
    """The preprocessed volume in which the keypoints were found. None for a phantom."""


def build_pose(volume: Volume, head: HeadResult, body: BodyResult | None, is_phantom: bool) -> Pose:
    """Return the pose in `volume`, without a prescription. `body` is None until the body stage has run."""
    series, index = volume.series, volume.index
    if body and (estimate := body.estimate):
        keypoints_mm, confidence, smpl = estimate
        pose = build_body_pose(series, index, keypoints_mm, confidence, smpl, head.cause, body.trunk_invalid_cause)
    elif is_phantom:
        pose = replace(build_lost_pose(series, index), head=head.part)
        pose = pose if head.cause == "no_phantom" else replace(pose, status="uncertain")
    else:
        pose = build_lost_pose(series, index, (body.trunk_invalid_cause if body else head.cause) or "no_fetus")
    if head.is_valid:
        pose = replace(pose, status="tracking", head=head.part, head_motion=head.motion)
    return replace(
        pose,
        heads_mm=head.heads_mm,
        phantom=is_phantom,
        view_centre_mm=volume.centre_mm,
        tr_s=volume.tr_s,
        gestational_weeks=volume.gestational_weeks,
    )


def build_body_pose(
    series: str,
    index: int,
    keypoints_mm: np.ndarray,
    confidence: np.ndarray,
    smpl: Smpl,
    head_invalid_cause: Cause | None,
    trunk_invalid_cause: Cause | None,
) -> Pose:
    """Return an "uncertain" pose whose head and trunk are derived from (16, 3) `keypoints_mm` and (16,) `confidence`.

    A part is valid if its cause is None.
    """
    head = create_head_part(compute_lps_from_head(keypoints_mm), confidence)
    trunk = create_trunk_part(compute_lps_from_trunk(keypoints_mm), confidence)
    return Pose(
        series,
        index,
        "uncertain",
        dict(zip(KEYPOINTS, keypoints_mm.copy(), strict=True)),
        dict(zip(KEYPOINTS, confidence.tolist(), strict=True)),
        head.invalidate(head_invalid_cause, "head") if head_invalid_cause else head,
        trunk.invalidate(trunk_invalid_cause, "trunk") if trunk_invalid_cause else trunk,
        smpl,
    )


def build_lost_pose(series: str, index: int, cause: Cause = "no_fetus") -> Pose:
    """Return a "lost" pose for volume `index` of `series`, with no keypoints and both parts invalid for `cause`."""
    head, trunk = Part().invalidate(cause, "head"), Part().invalidate(cause, "trunk")
    return Pose(series, index, "lost", dict.fromkeys(KEYPOINTS), dict.fromkeys(KEYPOINTS, 0.0), head, trunk)
