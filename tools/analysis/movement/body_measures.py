"""The body measurements of the cohort table, from the body masks of a few volumes of each series."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ....proto import Pose, Refused
from ....proto.series import is_same_series
from ....tracker import TrackingResult
from ....tracker.body.model import BodyModel
from ....tracker.image.image import Image
from ...body_model.fitting.biometry import MEASUREMENT_NAMES, measure_subject
from ...body_model.fitting.observations import Observation
from ...body_model.fitting.registration import BodyRegistration
from ...body_model.fitting.surfaces import extract_mask_surface
from ...io.nifti.file import NiftiFile
from ...skeletons.pose_table import PoseTable
from ..exports.masks import convert_logits_to_probabilities

_MAX_MASK_COUNT = 6  # per series; the registration time grows in proportion

type MasksByPose = dict[Pose, Image]
"""Body mask probabilities."""


class MaskSampler:
    """Keeps the body masks of a few evenly spaced volumes of each series that is being tracked."""

    def __init__(self) -> None:
        self.masks_by_pose: MasksByPose = {}
        self._previous_pose: Pose | None = None
        self._reset_series()

    def add_result(self, result: TrackingResult) -> None:
        """Keep the mask of `result` if it falls on the current stride, which doubles when there are too many."""
        pose = result.pose
        if not (self._previous_pose and is_same_series(pose, self._previous_pose)):
            self._reset_series()
        self._previous_pose = pose
        if not _is_measurable(pose):
            return
        if self._measurable_count % self._stride == 0:
            self.masks_by_pose[pose] = convert_logits_to_probabilities(result.body_mask_logits)
            self._sampled_poses.append(pose)
        self._measurable_count += 1
        if len(self._sampled_poses) > _MAX_MASK_COUNT:
            for discarded_pose in self._sampled_poses[1::2]:
                del self.masks_by_pose[discarded_pose]
            del self._sampled_poses[1::2]
            self._stride *= 2

    def _reset_series(self) -> None:
        self._sampled_poses: list[Pose] = []
        self._measurable_count = 0
        self._stride = 1


def read_exported_masks(table: PoseTable, path: Path) -> MasksByPose:
    """Return a few evenly spaced masks from `path`, the `--masks` export of `table`. It may be absent."""
    rows = [row for row, pose in enumerate(table.poses) if _is_measurable(pose)]
    if not (rows and path.exists()):
        return {}
    file = NiftiFile(path)
    if file.volume_count != len(table):  # the masks include unreadable first or last volumes, which have no pose
        return {}
    rows = rows[:: -(-len(rows) // _MAX_MASK_COUNT)]
    masks = (Image(mask.astype(np.float32), file.lps_from_voxel) for mask in file.read_voxels(rows))
    return dict(zip((table.poses[row] for row in rows), masks, strict=True))


def measure_body(table: PoseTable, masks_by_pose: MasksByPose, femur_lengths_mm: Sequence[float]) -> dict[str, float]:
    """Return the value of each of `MEASUREMENT_NAMES` for `table`, or NaN where the data does not determine it.

    The femur length is the mean of the known `femur_lengths_mm`. The others need some of `masks_by_pose`.
    """
    values = dict.fromkeys(MEASUREMENT_NAMES, np.nan)
    observations = [
        Observation.from_pose(pose, extract_mask_surface(mask.data, mask.lps_from_voxel))
        for pose in table.poses
        if (mask := masks_by_pose.get(pose))
    ]
    if observations:
        with suppress(Refused):  # too few keypoints were detected
            registration = BodyRegistration(BodyModel.load(), observations)
            list(registration.run_stages())
            values |= {name: result.value for name, result in measure_subject(registration).items() if result}
    known_lengths_mm = [length_mm for length_mm in femur_lengths_mm if np.isfinite(length_mm)]
    return values | {"femur_length_mm": float(np.mean(known_lengths_mm)) if known_lengths_mm else np.nan}


def _is_measurable(pose: Pose) -> bool:
    return pose.head.valid and pose.trunk.valid
