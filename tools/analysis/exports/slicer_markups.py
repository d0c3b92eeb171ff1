"""Export of scans and their keypoints to 3D Slicer, for manual correction."""

import gzip
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np

from ....proto import Pose
from ....proto.pose import get_keypoint_array
from ....proto.transforms import LPS_FROM_RAS
from ...io.labels.landmarks import LabelledScan
from ...io.labels.markups import write_markups
from ...io.nifti.file import get_nifti_stem
from ...io.output_files import open_atomic


def export_markups(scans: Sequence[LabelledScan], poses: Sequence[Pose], output_directory: Path) -> list[LabelledScan]:
    """Write a 3D NIfTI file and a Slicer point list for each of `scans` into `output_directory`.

    An unlabelled keypoint is written at its position in the corresponding entry of `poses`, as an unselected point.
    Return copies of `scans` whose `markups` is the path of the point list.
    """
    output_directory.mkdir(exist_ok=True)
    exported_scans = []
    for scan_number, (scan, pose) in enumerate(zip(scans, poses, strict=True), 1):
        volume = scan.volume
        stem = f"{scan_number:03d}_{get_nifti_stem(Path(volume.series))}_frame-{volume.index}"
        image = nibabel.Nifti1Image(volume.data.astype(np.float32), LPS_FROM_RAS @ volume.lps_from_voxel)
        with open_atomic(output_directory / f"{stem}.nii.gz", "wb") as file:
            file.write(gzip.compress(image.to_bytes(), compresslevel=1))

        is_labelled = np.isfinite(scan.keypoints_mm).all(1)
        points_mm = np.where(is_labelled[:, None], scan.keypoints_mm, get_keypoint_array(pose))
        markups_path = output_directory / f"{stem}.mrk.json"
        write_markups(markups_path, points_mm, is_labelled)
        exported_scans.append(replace(scan, markups=markups_path))
    return exported_scans
