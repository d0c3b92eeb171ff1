"""The `simulate` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ...proto import Refused
from ..io.output_files import check_output_paths
from .console import show_progress
from .options import Force, KeypointsFile, Seed, VolumeShape, VoxelMm


def run_simulate(
    out: Annotated[
        Path, Option(help="The 4D .nii or .nii.gz file to write. Its true keypoints are written to NAME_keypoints.csv.")
    ],
    frames: Annotated[int, Option(min=1, max=32767, help="Number of volumes in the series.")] = 20,
    keypoints: KeypointsFile = None,
    weeks: Annotated[
        float | None, Option(help="Gestational age in weeks. By default it is estimated from --keypoints, or random.")
    ] = None,
    shape: VolumeShape = (120, 120, 80),
    voxel_mm: VoxelMm = (3.0, 3.0, 3.0),
    tr: Annotated[float, Option(help="Repetition time: seconds between volumes.")] = 3.0,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Simulate an EPI series of a moving fetus, with its true keypoints."""
    import numpy as np

    from ..io.labels.joint_coord import read_keypoints
    from ..io.nifti.file import NIFTI_SUFFIXES, get_nifti_stem
    from ..simulation.series import AcquisitionProtocol, SimulatedSeries, write_series
    from ..skeletons.outliers import find_inlier_frames

    if not out.name.endswith(NIFTI_SUFFIXES):
        raise Refused(f"--out {out} must end in .nii or .nii.gz")
    recorded_mm = read_keypoints(keypoints) if keypoints else None
    series = SimulatedSeries(frames, seed, weeks, recorded_mm, AcquisitionProtocol(shape, voxel_mm, tr))
    truth_path = out.with_name(f"{get_nifti_stem(out)}_keypoints.csv")
    check_output_paths(out, truth_path, force=force, inputs=[keypoints])
    write_series(series, show_progress(series, "simulating"), out, truth_path)
    if recorded_mm is not None:
        outlier_indices = np.flatnonzero(~find_inlier_frames(recorded_mm))
        if outlier_indices.size:
            print(f"skipped {outlier_indices.size} outlier frames of {keypoints}; the first is {outlier_indices[0]}")
    print(f"wrote {len(series)} volumes at {series.weeks:.1f} weeks to {out}, and their keypoints to {truth_path}")
