"""The keypoints and body surface observed in each frame, and readers for the files that store them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ....proto import Pose, Refused, Volume
from ....proto.keypoints import HEAD
from ....proto.motion import is_volume_usable
from ....proto.pose import get_confidence_array, get_keypoint_array
from ....proto.transforms import transform_points
from ....tracker.body.model import BodyModel
from ....tracker.keypoints.confidence import MIN_DETECTION_CONFIDENCE
from ...io.labels.joint_coord import DEFAULT_LPS_FROM_VOXEL, read_joint_coord
from ...io.nifti.file import NIFTI_SUFFIXES
from ...io.pose_tables import read_pose_table
from ...io.series import get_file_grid, open_series
from .surfaces import Surface, extract_mask_surface

_MAX_MASK_DISTANCE_MM = 40.0  # the limit on the median distance from a keypoint to its frame's mask surface


@dataclass(frozen=True, eq=False)
class Observation:
    """The keypoints of one frame, and optionally its body surface."""

    index: int
    """The volume index in the series."""
    keypoints_mm: np.ndarray
    """Shape (16, 3), in LPS. A missing keypoint is NaN."""
    confidence: np.ndarray
    """Shape (16,). It is zero for a missing keypoint."""
    surface: Surface | None = None
    lps_from_voxel: np.ndarray = field(default_factory=DEFAULT_LPS_FROM_VOXEL.copy)
    """The voxel grid of the coordinates in a .mat file. It is the mask's grid if there is a mask."""
    time_s: float | None = None
    gestational_weeks: float | None = None
    is_fitted: bool = False
    """Whether the keypoints are the output of an earlier `fit`, and therefore not independent observations."""
    is_motion_corrupted: bool = False
    """Whether the head moved so much during the volume's acquisition that the volume is not usable."""
    has_valid_head: bool = False
    """Whether the head tracker has validated the head keypoints against the image."""
    body_fingerprint: str | None = None
    """Identifies the body model with which the keypoints were tracked or fitted, if there is one."""

    @classmethod
    def from_labels(cls, index: int, keypoints_mm: np.ndarray, surface: Surface | None = None) -> Observation:
        """Create an observation from the (16, 3) labels `keypoints_mm`. Every finite label has confidence 1."""
        return cls(index, keypoints_mm, np.isfinite(keypoints_mm).all(1).astype(float), surface)

    @classmethod
    def from_pose(cls, pose: Pose, surface: Surface | None = None) -> Observation:
        """Create an observation from `pose`, omitting the keypoints that only the body model estimated."""
        confidence = get_confidence_array(pose)
        is_detected = confidence > MIN_DETECTION_CONFIDENCE
        keypoints_mm = np.where(is_detected[:, None], get_keypoint_array(pose), np.nan)
        return cls(
            pose.index,
            keypoints_mm,
            confidence * is_detected,
            surface,
            is_fitted=pose.head.cause == "no_image",
            is_motion_corrupted=pose.head.cause == "moved_within_volume"
            or not is_volume_usable(None, pose.head_motion),
            has_valid_head=pose.head.valid,
            body_fingerprint=pose.body_fingerprint,
        )

    def remove_body_keypoints(self) -> Observation:
        """Return a copy in which every keypoint except those of the head is missing."""
        is_head = np.isin(np.arange(len(self.confidence)), HEAD)
        keypoints_mm = np.where(is_head[:, None], self.keypoints_mm, np.nan)
        return replace(self, keypoints_mm=keypoints_mm, confidence=self.confidence * is_head)


def check_body_model(observations: Sequence[Observation], body: BodyModel) -> None:
    """Raise `Refused` if any of `observations` was tracked or fitted with a body model other than `body`."""
    if {observation.body_fingerprint for observation in observations} - {None, body.fingerprint}:
        raise Refused("the poses were fitted with another body model; pass that model as --body")


def read_observations(keypoints_path: Path, masks_path: Path | None = None) -> list[Observation]:
    """Read one series from the pose file or .mat file `keypoints_path`, with the body masks in `masks_path`.

    If masks are given, the coordinates in a .mat file are voxel indices of those masks. Raise `Refused` if the masks
    differ from the keypoints in frame count or position.
    """
    table = read_pose_table(keypoints_path)
    stored_grids = read_joint_coord(keypoints_path).lps_from_voxel if keypoints_path.suffix == ".mat" else None
    poses = [row.pose for row in table.rows if row.pose]
    masks = list(_read_mask_surfaces(masks_path)) if masks_path else [(None, DEFAULT_LPS_FROM_VOXEL)] * len(poses)
    if len(masks) == len(table):  # volumes without a pose have a mask too
        masks = [mask for mask, row in zip(masks, table.rows, strict=True) if row.pose]
    if len(masks) != len(poses):
        raise Refused(
            f"{keypoints_path} has {len(table)} frames, but {masks_path} has {len(masks)}; provide one mask per frame"
        )

    time_s_by_index = dict(zip(table.index.tolist(), table.time_s.tolist(), strict=True))
    observations = []
    for pose, (surface, lps_from_voxel) in zip(poses, masks, strict=True):
        observation = Observation.from_pose(pose, surface)
        keypoints_mm = observation.keypoints_mm
        if table.from_labels:  # the labels were read on the default grid, so map them to the mask's grid
            keypoints_mm = transform_points(lps_from_voxel @ np.linalg.inv(DEFAULT_LPS_FROM_VOXEL), keypoints_mm)
        time_s = time_s_by_index[pose.index]
        observations.append(
            replace(
                observation,
                keypoints_mm=keypoints_mm,
                lps_from_voxel=lps_from_voxel if stored_grids is None else stored_grids[pose.index],
                time_s=None if np.isnan(time_s) else time_s,
                gestational_weeks=table.weeks,
            )
        )
    if masks_path and not _are_masks_aligned(observations):
        raise Refused(
            f"the masks in {masks_path} are empty or not aligned with the keypoints in {keypoints_path} (the median"
            f" distance must be under {_MAX_MASK_DISTANCE_MM:g} mm); provide the masks of the same series"
        )
    return observations


def read_subject(directory: Path) -> list[Observation]:
    """Read a subject's `directory`, which contains one keypoint file and either masks.nii.gz or masks/."""
    keypoint_paths = [path for path in directory.glob("[!.]*") if path.suffix in (".mat", ".jsonl")]
    mask_paths = [path for suffix in ("", *NIFTI_SUFFIXES) if (path := directory / f"masks{suffix}").exists()]
    if len(keypoint_paths) != 1 or len(mask_paths) != 1:
        raise Refused(
            f"{directory} must contain exactly one .mat or .jsonl file, and either masks.nii.gz or a masks directory"
        )
    return read_observations(keypoint_paths[0], mask_paths[0])


def _read_mask_surfaces(masks_path: Path) -> Iterator[tuple[Surface | None, np.ndarray]]:
    """Yield the surface and the `lps_from_voxel` of each mask in `masks_path`, in the file's axis order."""
    source = open_series(masks_path)
    for item in source:
        if isinstance(item, Refused):
            raise item
        if isinstance(item, Volume):
            yield extract_mask_surface(item.data, item.lps_from_voxel), get_file_grid(source, item).lps_from_voxel


def _are_masks_aligned(observations: Sequence[Observation]) -> bool:
    """Return whether the median distance from a keypoint to its frame's surface is under `_MAX_MASK_DISTANCE_MM`."""
    distances_mm = []
    for observation in observations:
        if observation.surface:
            detected_mm = observation.keypoints_mm[observation.confidence > 0]
            distances_mm += observation.surface.tree.query(detected_mm)[0].tolist()
    return bool(distances_mm and np.median(distances_mm) < _MAX_MASK_DISTANCE_MM)
