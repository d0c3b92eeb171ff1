"""The fMRI export: one series, motion-corrected and resampled into the head coordinate frame."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from ....proto import Pose, Refused, Volume
from ....proto.pose import get_keypoint_array
from ....proto.transforms import LPS_FROM_RAS, make_affine
from ....tracker import TrackingResult
from ....tracker.body.growth import estimate_head_scale
from ...io.bids_names import parse_entities
from ...io.file_grid import FileGrid
from ...io.nifti.header import build_nifti_header
from ...io.output_files import open_atomic, write_json
from ...skeletons.pose_table import PoseTable
from ..head_motion import HeadFrameChain, HeadTrajectory, select_source_rows
from .frame_spool import FrameSpool, SpooledFrame
from .head_resampling import HeadSpaceResampler
from .masks import convert_logits_to_probabilities

_FIELD_OF_VIEW_MM = 144.0  # The side of the cubic output grid.
_MIN_VOXEL_SIZE_MM = 1.5  # The output voxel size is the input's smallest voxel side, but no less than this.
_MAX_TIMING_DEVIATION = 0.01  # Intervals that differ from their median by a larger fraction are listed individually.
# BIDS requires a reference for a space that is not a standard template.
_SPATIAL_REFERENCE = "The fetal head, with the origin at the brain centre and RAS axes"
_ITK_TRANSFORM_TEMPLATE = """#Insight Transform File V1.0
#Transform 0
Transform: AffineTransform_double_3_3
Parameters: {}
FixedParameters: 0 0 0
"""


class HeadSeriesExport:
    """Resamples each volume of one series onto a cubic grid in the head frame, centred on the brain."""

    FILE_SUFFIXES: ClassVar = (
        "_space-head_desc-preproc_bold.nii.gz",
        "_space-head_desc-preproc_bold.json",
        "_space-head_desc-brain_mask.nii.gz",
        "_space-head_desc-brain_mask.json",
        "_from-orig_to-head_mode-image_xfm/",
    )
    """The suffixes of the paths that `SpooledHeadSeries.write_files` takes. A trailing slash marks a directory."""

    def __init__(self, spool: FrameSpool, grid: FileGrid) -> None:
        """Prepare to store frames in `spool`, on a grid whose voxel size is derived from the input's `grid`."""
        self._spool = spool
        voxel_size_mm = max(np.linalg.norm(grid.lps_from_voxel[:3, :3], axis=0).min().round(2), _MIN_VOXEL_SIZE_MM)
        side_voxels = round(_FIELD_OF_VIEW_MM / voxel_size_mm)
        self._shape = side_voxels, side_voxels, side_voxels
        origin_mm = np.full(3, -voxel_size_mm * (side_voxels - 1) / 2)
        self._head_from_voxel = LPS_FROM_RAS @ make_affine(voxel_size_mm * np.eye(3), origin_mm)
        self._resampler = HeadSpaceResampler(self._head_from_voxel, self._shape)
        self._frames_by_pose: dict[Pose, SpooledFrame] = {}
        self._frame_chain = HeadFrameChain()
        self._itk_from_lps = grid.itk_from_lps
        self._brain_probability_sum = np.zeros(self._shape)

    def add_volume(self, result: TrackingResult, volume: Volume) -> None:
        """Resample and store `volume`, and accumulate its brain mask, if its tracking `result` has a valid head."""
        lps_from_head = self._frame_chain.convert_pose(result.pose)
        if result.compute_brain_mask_logits is None or lps_from_head is None:
            return
        brain_probabilities = convert_logits_to_probabilities(result.compute_brain_mask_logits())
        lps_from_grid = lps_from_head @ self._head_from_voxel
        self._brain_probability_sum += brain_probabilities.resample_to_grid(lps_from_grid, self._shape).data
        head_scale = estimate_head_scale(get_keypoint_array(result.pose))
        frame = self._resampler.resample_volume(volume, lps_from_head, head_scale)
        self._frames_by_pose[result.pose] = self._spool.append_frame(frame)

    def finish_series(self) -> SpooledHeadSeries:
        """Store the mean brain mask and return the object that writes the files, which holds no image in memory."""
        is_brain = self._brain_probability_sum > len(self._frames_by_pose) / 2
        brain_mask = self._spool.append_frame(is_brain.astype(np.uint8))
        return SpooledHeadSeries(
            self._spool, self._head_from_voxel, self._shape, self._frames_by_pose, brain_mask, self._itk_from_lps
        )


@dataclass(frozen=True, eq=False)
class SpooledHeadSeries:
    """A completely resampled series whose images are in `spool`."""

    spool: FrameSpool
    head_from_voxel: np.ndarray
    """The (4, 4) affine of the output grid, in mm."""
    shape: tuple[int, int, int]
    frames_by_pose: dict[Pose, SpooledFrame]
    """The frame of each pose that has a valid head, in acquisition order."""
    brain_mask: SpooledFrame
    itk_from_lps: np.ndarray
    """See `FileGrid.itk_from_lps`."""

    def write_files(
        self,
        table: PoseTable,
        bold_path: Path,
        bold_sidecar_path: Path,
        mask_path: Path,
        mask_sidecar_path: Path,
        transform_directory: Path,
    ) -> None:
        """Write the 4D image, the brain mask, their sidecars, and one ITK transform for each row of `table`.

        A row without a valid head repeats another row. Raise `Refused` if no volume has a valid head.
        """
        if not self.frames_by_pose:
            raise Refused("--export fmri has no head series to write, because no volume has a valid head")
        source_rows = select_source_rows(np.array([pose in self.frames_by_pose for pose in table.poses]))
        bold_shape = *self.shape, len(table)
        bold_header = build_nifti_header(bold_shape, np.float32, self.head_from_voxel, table.interval_s, "aligned")
        self.spool.write_nifti(bold_path, bold_header, [self.frames_by_pose[table.poses[row]] for row in source_rows])
        task = parse_entities(bold_path.name).get("task")
        common_fields = {"SpatialReference": _SPATIAL_REFERENCE} | ({"TaskName": task} if task else {})
        processing_fields = {"SkullStripped": False, "SliceTimingCorrected": False}
        write_json(bold_sidecar_path, _describe_timing(table) | processing_fields | common_fields)

        mask_header = build_nifti_header(self.shape, np.uint8, self.head_from_voxel, None, "aligned")
        self.spool.write_nifti(mask_path, mask_header, [self.brain_mask])
        write_json(mask_sidecar_path, {"Type": "Brain"} | common_fields)
        itk_from_head = self.itk_from_lps @ HeadTrajectory.from_table(table).lps_from_head[source_rows]
        _write_itk_transforms(itk_from_head, transform_directory)


def delete_itk_transforms(directory: Path) -> None:
    """Delete the numbered .tfm files in `directory`, and `directory` itself unless it contains other files."""
    for path in directory.glob("[0-9]" * 5 + ".tfm*"):
        path.unlink()
    with suppress(OSError):
        directory.rmdir()


def _describe_timing(table: PoseTable) -> dict[str, object]:
    """Return the BIDS fields for the volume times of `table`: a TR if they are evenly spaced, and otherwise a list."""
    intervals_s, tr_s = np.diff(table.time_s), table.interval_s or table.tr_s
    if tr_s is None:
        return {}
    if np.allclose(intervals_s, tr_s, rtol=_MAX_TIMING_DEVIATION) or not np.all(intervals_s > 0):
        return {"RepetitionTime": round(tr_s, 6)}
    # BIDS requires a duration with VolumeTiming. The shortest interval is its upper bound.
    duration_s = round(float(intervals_s.min()), 6)
    return {"VolumeTiming": table.time_s.round(6).tolist(), "FrameAcquisitionDuration": duration_s}


def _write_itk_transforms(transforms: np.ndarray, directory: Path) -> None:
    """Replace the numbered .tfm files in `directory` with the (rows, 4, 4) `transforms`."""
    delete_itk_transforms(directory)
    directory.mkdir(exist_ok=True)
    for row, transform in enumerate(transforms):
        parameters = " ".join(f"{value:.9f}" for value in (*transform[:3, :3].flat, *transform[:3, 3]))
        with open_atomic(directory / f"{row:05d}.tfm", is_private=False) as file:
            file.write(_ITK_TRANSFORM_TEMPLATE.format(parameters))
