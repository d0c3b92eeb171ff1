"""Export of the networks' masks of one series, as a 4D NIfTI file on the grid of its first volume."""

from pathlib import Path
from typing import ClassVar, Self

import numpy as np
from scipy.special import expit

from ....proto import Pose, Volume
from ....tracker import TrackingResult
from ....tracker.image.image import Image
from ...io.file_grid import FileGrid
from ...io.nifti.header import build_nifti_header
from ...skeletons.pose_table import PoseTable
from .frame_spool import FrameSpool, SpooledFrame


def convert_logits_to_probabilities(logits: Image) -> Image:
    """Return the sigmoid of `logits`, on the same grid."""
    return Image(expit(logits.data), logits.lps_from_voxel)


class BodyMaskExport:
    """The body mask probabilities of one series, quantized to 8 bits."""

    FILE_SUFFIXES: ClassVar = ("_desc-body_probseg.nii.gz",)
    _MAX_STORED_VALUE: ClassVar = 255  # The integer that represents a probability of 1.

    def __init__(self, spool: FrameSpool, grid: FileGrid) -> None:
        """Prepare to store masks in `spool`, resampled to `grid`, that of the first volume."""
        self._spool = spool
        self._shape = grid.shape
        self._lps_from_voxel = grid.lps_from_voxel
        self._frames_by_pose: dict[Pose, SpooledFrame] = {}

    def add_volume(self, result: TrackingResult, volume: Volume) -> None:
        """Store the mask of `result`, the tracking result of `volume`, if it has one."""
        if logits := self._get_logits(result):
            probabilities = convert_logits_to_probabilities(logits).resample_to_grid(self._lps_from_voxel, self._shape)
            quantized = (self._MAX_STORED_VALUE * probabilities.data + 0.5).astype(np.uint8)
            self._frames_by_pose[result.pose] = self._spool.append_frame(quantized)

    def finish_series(self) -> Self:
        """Return the object that writes the file. This export holds no image in memory, so it is its own writer."""
        return self

    def write_files(self, table: PoseTable, path: Path) -> None:
        """Write one frame for each row of `table` to `path`. A row without a mask gets a frame of zeros."""
        empty_frame = self._spool.append_frame(np.zeros(self._shape, np.uint8))
        header = build_nifti_header((*self._shape, len(table)), np.uint8, self._lps_from_voxel, table.interval_s)
        header.set_slope_inter(1 / self._MAX_STORED_VALUE, 0)
        self._spool.write_nifti(path, header, [self._frames_by_pose.get(pose, empty_frame) for pose in table.poses])

    def _get_logits(self, result: TrackingResult) -> Image | None:
        """Return the logits of the exported mask in `result`, or None if it has none."""
        return result.body_mask_logits


class BrainMaskExport(BodyMaskExport):
    """The binary brain masks of one series. A mask is empty if the head is not valid."""

    FILE_SUFFIXES: ClassVar = ("_desc-brain_mask.nii.gz",)
    _MAX_STORED_VALUE: ClassVar = 1

    def _get_logits(self, result: TrackingResult) -> Image | None:
        return result.compute_brain_mask_logits() if result.compute_brain_mask_logits else None
