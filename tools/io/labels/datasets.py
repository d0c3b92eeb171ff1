"""Reading of a directory of scans for training, evaluation or labelling.

Labels come from a `landmarks.csv` table or, in the layout of the fetal-pose tools, from `SUBJECT/SUBJECT.mat` files.
"""

import logging
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from ....proto import KEYPOINTS, Refused
from ....proto.transforms import transform_points
from ...skeletons.proportions import estimate_gestational_weeks
from ..bids_names import is_exported_image
from ..nifti.file import NIFTI_SUFFIXES, NiftiFile, get_natural_sort_key, get_nifti_stem, is_nifti_path
from .joint_coord import read_joint_coord
from .landmarks import LabelledScan, read_landmarks, read_single_volume, read_volumes

log = logging.getLogger(__name__)

# The number of evenly spaced volumes that are selected for labelling from a 4D file.
_DEFAULT_VOLUMES_PER_FILE = 5


def read_labelled_scans(directory: Path, table_path: Path | None = None) -> list[LabelledScan]:
    """Return the scans in `directory` that have at least one label.

    The labels come from `table_path`, or else from `landmarks.csv`, or else from the subject directories.
    """
    scans = _read_listed_scans(directory, table_path)
    if not scans:
        raise Refused(f"{directory} contains neither landmarks.csv nor a SUBJECT/SUBJECT.mat file")
    labelled_scans = [scan for scan in scans if np.isfinite(scan.keypoints_mm).any()]
    if not labelled_scans:
        raise Refused(
            f"{table_path or directory}: no keypoint is labelled; add columns such as brain_i, brain_j and brain_k"
        )
    if len(labelled_scans) < len(scans):
        log.warning("skipping %d of %d scans, which have no labels", len(scans) - len(labelled_scans), len(scans))
    return labelled_scans


def read_scans_for_labelling(
    path: Path, table_path: Path | None, volume_indices: Collection[int] | None
) -> list[LabelledScan]:
    """Return the scans in the file or directory `path`, with or without labels.

    If `table_path` or a label file in `path` lists scans, those are returned. Otherwise every NIfTI file is read,
    and `volume_indices` selects the volumes of each 4D file (default: five evenly spaced volumes).
    """
    scans = _read_listed_scans(path, table_path) if path.is_dir() or table_path else []
    if scans:
        if volume_indices:
            raise Refused(f"--frames does not apply, because a label file lists the scans in {path}; pass a NIfTI file")
        return scans
    directory, candidate_files = (path, path.rglob("[!.]*")) if path.is_dir() else (path.parent, [path])
    for file in sorted(filter(is_nifti_path, candidate_files)):
        if file != path and (is_exported_image(file) or file.with_name(f"{get_nifti_stem(file)}.mrk.json").exists()):
            continue  # an output of `replay`, or a copy that `label` wrote for 3D Slicer
        volume_count = NiftiFile(file).volume_count
        default_indices = set(np.linspace(0, volume_count - 1, _DEFAULT_VOLUMES_PER_FILE, dtype=int).tolist())
        indices = volume_indices if volume_indices and volume_count > 1 else default_indices
        relative_path = file.relative_to(directory)
        # The exam includes the subdirectory, because different patients' files often have the same name.
        exam = relative_path.with_name(get_nifti_stem(file)).as_posix()
        for volume in read_volumes(directory, relative_path.as_posix(), indices):
            no_labels = np.full((len(KEYPOINTS), 3), np.nan)
            no_flags = np.zeros(len(KEYPOINTS), bool)
            scans.append(LabelledScan(volume, exam, None, no_labels, no_flags, no_flags))
    if not scans:
        raise Refused(f"{path} contains no NIfTI file")
    return scans


def _read_listed_scans(path: Path, table_path: Path | None) -> list[LabelledScan]:
    """Return the scans that a landmarks table or the subjects' `.mat` files list, which may be none."""
    if table_path or (path / "landmarks.csv").exists():
        return read_landmarks(path.parent if path.is_file() else path, table_path)
    label_paths = [subject / f"{subject.name}.mat" for subject in sorted(path.iterdir())]
    return [scan for label_path in label_paths if label_path.exists() for scan in _read_subject_scans(label_path)]


def _read_subject_scans(label_path: Path) -> Iterator[LabelledScan]:
    """Pair the time points in `label_path` with the 3D NIfTI files in its directory, in natural sort order.

    Time points without labels are skipped. The gestational age is estimated from the distance between the eyes.
    """
    subject_directory = label_path.parent
    subject = subject_directory.name
    voxels = read_joint_coord(label_path).voxels
    image_paths = [path for path in subject_directory.glob("[!.]*") if path.name.endswith(NIFTI_SUFFIXES)]
    image_paths.sort(key=get_natural_sort_key)
    if len(image_paths) < len(voxels):
        raise Refused(
            f"{label_path} labels {len(voxels)} volumes, but {subject_directory} has {len(image_paths)} NIfTI files"
        )
    volumes, keypoints_mm = [], []
    for image_path, keypoint_voxels in zip(image_paths, voxels, strict=False):
        if np.isfinite(keypoint_voxels).any():
            volume = read_single_volume(subject_directory.parent, f"{subject}/{image_path.name}")
            volumes.append(volume)
            keypoints_mm.append(transform_points(volume.lps_from_voxel, keypoint_voxels))
    weeks = estimate_gestational_weeks(np.reshape(keypoints_mm, (-1, *voxels.shape[1:])))
    no_flags = np.zeros(voxels.shape[1], bool)
    for volume, volume_keypoints_mm in zip(volumes, keypoints_mm, strict=True):
        yield LabelledScan(volume, subject, weeks, volume_keypoints_mm, no_flags, no_flags)
