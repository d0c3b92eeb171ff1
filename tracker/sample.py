"""The built-in test volume. It was made by `fetaltrack simulate`, so it contains no patient data."""

from pathlib import Path

import numpy as np

from ..proto import Volume

SAMPLE_PATH = Path(__file__).with_name("sample.npz")
_TYPICAL_SHAPE = (120, 120, 80)


def load_sample_volume(index: int = 0) -> tuple[Volume, np.ndarray]:
    """Return the sample as volume `index`, zero-padded to 120x120x80, and its true (16, 3) keypoints in LPS mm."""
    with np.load(SAMPLE_PATH) as sample:
        data = sample["data"].astype(np.int16)
        padding = [(0, padded - stored) for stored, padded in zip(data.shape, _TYPICAL_SHAPE, strict=True)]
        return Volume("sample", index, np.pad(data, padding), sample["lps_from_voxel"]), sample["keypoints_mm"]
