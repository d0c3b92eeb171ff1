"""The Python interface: track a file or an array, load saved poses, and compute movement statistics."""

import warnings
from collections.abc import Iterable
from functools import cache
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ..proto import Refused, Volume
from ..proto.transforms import LPS_FROM_RAS
from ..tracker import Tracker, load_tracker
from .analysis.movement.statistics import compute_movement_statistics
from .analysis.replay import Replayer
from .io.nifti.file import replace_non_finite_voxels
from .io.pose_tables import read_pose_table
from .io.prefetch import prefetch_items
from .io.replay_jobs import create_single_job
from .io.series import Overrides, SeriesItem
from .io.series_reader import SeriesReader
from .skeletons.pose_table import PoseTable

__all__ = ["PoseTable", "Refused", "load", "movement", "track"]


def track(
    images: str | PathLike[str] | np.ndarray,
    affine: ArrayLike | None = None,
    *,
    tr_s: float | None = None,
    weeks: float | None = None,
    model: str | PathLike[str] | None = None,
    engine: str = "auto",
    symmetries: int = 1,
    look_ahead: bool = False,
) -> PoseTable:
    """Track one series and return its poses, with one row for each input volume.

    `images` is any path that `fetaltrack replay` accepts, or an array of shape (i, j, k) or (i, j, k, time). An array
    requires `affine`, its (4, 4) voxel-to-RAS matrix in mm, as in nibabel. `tr_s` (the repetition time in seconds) and
    `weeks` (the gestational age) override the input's values. `model` is a model directory, and `engine` names the
    inference engine. The keypoint network is averaged over `symmetries` orientations of each volume, from 1 to 48.
    With `look_ahead`, later volumes revise the limb joints that have not moved since.

    An unusable volume produces a warning and an empty row. Raise `Refused` if no volume is usable, or if `images`
    contains several series.
    """
    if isinstance(images, np.ndarray) == (affine is None):
        raise Refused("affine is required when images is an array, and must be None when images is a path")
    if isinstance(images, np.ndarray):
        items = _split_into_volumes(images, np.array(affine, float))
    else:
        job = create_single_job(Path(images), None, None)
        items = prefetch_items(job.open_source())
        weeks = job.find_gestational_weeks() if weeks is None else weeks
    reader = SeriesReader(items, Overrides(tr_s=tr_s, gestational_weeks=weeks), warnings.warn)
    tracker = _load_cached_tracker(Path(model) if model else None, engine)
    tables = Replayer(tracker.average_symmetries(symmetries), look_ahead=look_ahead).compute_pose_tables(reader)
    if len(tables) > 1:
        raise Refused(f"{images} contains {len(tables)} series; track one series at a time")
    return tables[0]


def load(path: str | PathLike[str], *, tr_s: float | None = None, weeks: float | None = None) -> PoseTable:
    """Load one saved series from the .jsonl, .csv or .mat file at `path`.

    `tr_s` (the repetition time in seconds) and `weeks` (the gestational age) override the file's values.
    """
    return read_pose_table(Path(path)).apply_overrides(tr_s, weeks)


def movement(table: PoseTable) -> dict[str, float]:
    """Return the movement statistics of `table`, keyed by the column names of `fetaltrack movement`.

    Units are millimetres, seconds and degrees. A value is NaN if too few keypoints were detected to compute it.
    """
    return compute_movement_statistics(table)


@cache
def _load_cached_tracker(model_directory: Path | None, engine: str) -> Tracker:
    """Load the tracker once for each combination of `model_directory` and `engine`."""
    return load_tracker(model_directory, engine)


def _split_into_volumes(images: np.ndarray, ras_from_voxel: np.ndarray) -> Iterable[SeriesItem]:
    """Return one volume for each time point of `images`, (i, j, k) or (i, j, k, time)."""
    if images.ndim not in (3, 4) or images.dtype.kind not in "iuf":
        raise Refused(
            f"images has shape {images.shape} and dtype {images.dtype};"
            " pass integers or floats of shape (i, j, k) or (i, j, k, time)"
        )
    if ras_from_voxel.shape != (4, 4):
        raise Refused(f"affine has shape {ras_from_voxel.shape}; pass the (4, 4) voxel-to-RAS matrix")
    time_points = np.moveaxis(images, 3, 0) if images.ndim == 4 else images[None]
    return (
        Volume("array", index, replace_non_finite_voxels(data), LPS_FROM_RAS @ ras_from_voxel)
        for index, data in enumerate(time_points)
    )
