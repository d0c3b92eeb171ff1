"""A simulated EPI time series with its ground-truth keypoints, as an iterator and as files."""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
from nibabel.openers import ImageOpener

from ...proto import KEYPOINTS, Volume
from ...proto.limits import check_gestational_age, check_shape, check_volume
from ...proto.transforms import make_affine
from ...tracker.body.model import BodyModel
from ..io.nifti.header import build_nifti_header
from .exam import LabelledImage, SimulatedExam, make_centred_grid
from .motion import prepare_recorded_motion, sample_motion
from .tissues import TRAINING_RANGES, TissueRanges

_FLUID_INTENSITY = 600
"""The int16 voxel value of amniotic fluid at unit coil sensitivity."""


@dataclass(frozen=True)
class AcquisitionProtocol:
    """The grid, repetition time and contrast of a simulated series."""

    shape: tuple[int, int, int] = (120, 120, 80)
    voxel_mm: tuple[float, float, float] = (3.0, 3.0, 3.0)
    tr_s: float = 3.0
    tissue_ranges: TissueRanges = TRAINING_RANGES


class SimulatedSeries:
    """A moving fetus in one simulated exam. Iteration yields each `Volume` with its keypoints (16, 3) in LPS mm."""

    def __init__(
        self,
        frames: int,
        seed: int,
        weeks: float | None = None,
        recorded_mm: np.ndarray | None = None,
        protocol: AcquisitionProtocol = AcquisitionProtocol(),
    ) -> None:
        """Prepare a series of at most `frames` volumes at the gestational age `weeks`.

        The fetus follows the real keypoint series `recorded_mm` (n, 16, 3), less its outlier frames, or else a random
        walk in the pose prior. If `weeks` is None, it is estimated from `recorded_mm`, or else drawn from 26 to 36.
        """
        check_gestational_age(weeks)
        check_shape(protocol.shape)
        if recorded_mm is None:
            rng = np.random.default_rng(seed)
            weeks = weeks or rng.uniform(26, 36)
            self.poses_mm = np.array(list(islice(sample_motion(BodyModel.load(), weeks, rng), frames)))
            """Undistorted keypoints (frames, 16, 3) in LPS."""
        else:
            poses_mm, weeks = prepare_recorded_motion(recorded_mm, weeks)
            self.poses_mm = poses_mm[:frames]
        self.weeks = weeks
        self.protocol = protocol
        self.name = f"simulated-{seed}"
        centre_mm = (self.poses_mm.min((0, 1)) + self.poses_mm.max((0, 1))) / 2
        self.lps_from_voxel = make_centred_grid(centre_mm, protocol.shape, np.array(protocol.voxel_mm))
        self._exam = SimulatedExam(seed, weeks, centre_mm, protocol.tissue_ranges)
        check_volume(self._build_volume(0, np.zeros(protocol.shape, np.int16)))

    def __len__(self) -> int:
        return len(self.poses_mm)

    def __iter__(self) -> Iterator[tuple[Volume, np.ndarray]]:
        return (self.acquire_volume(index, np.zeros(3)) for index in range(len(self)))

    def acquire_volume(self, index: int, shift_mm: np.ndarray) -> tuple[Volume, np.ndarray]:
        """Return volume `index` with its field of view moved by `shift_mm` (3,), and its distorted keypoints."""
        lps_from_voxel = make_affine(np.eye(3), shift_mm) @ self.lps_from_voxel
        scan = self.acquire_image(index, self.protocol.shape, lps_from_voxel)
        data = np.minimum(_FLUID_INTENSITY * scan.image.data, np.iinfo(np.int16).max).astype(np.int16, order="F")
        return replace(self._build_volume(index, data), lps_from_voxel=lps_from_voxel), scan.keypoints_mm

    def acquire_image(self, index: int, shape: tuple[int, ...], lps_from_voxel: np.ndarray) -> LabelledImage:
        """Return a float32 image of the pose `index` on the grid of `shape` and `lps_from_voxel` (4, 4)."""
        return self._exam.acquire_image(self.poses_mm[index], shape, lps_from_voxel)

    def _build_volume(self, index: int, data: np.ndarray) -> Volume:
        return Volume(self.name, index, data, self.lps_from_voxel, self.protocol.tr_s)


def write_series(
    series: SimulatedSeries, frames: Iterable[tuple[Volume, np.ndarray]], image_path: Path, truth_path: Path
) -> None:
    """Stream the `frames` of `series` to a 4D NIfTI file at `image_path`, and their keypoints to CSV `truth_path`."""
    shape = (*series.protocol.shape, len(series))
    header = build_nifti_header(shape, np.int16, series.lps_from_voxel, series.protocol.tr_s)
    with ImageOpener(str(image_path), "wb") as image_file, truth_path.open("w", newline="") as truth_file:
        header.write_to(image_file)
        writer = csv.writer(truth_file)
        writer.writerow(["index", *(f"{name}_{axis}_mm" for name in KEYPOINTS for axis in "xyz")])
        for volume, keypoints_mm in frames:
            image_file.write(volume.data.tobytes("F"))
            writer.writerow([volume.index, *keypoints_mm.ravel().round(3)])
