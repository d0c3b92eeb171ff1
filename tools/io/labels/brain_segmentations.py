"""Reading of fetal brain tissue segmentations, labelled as in the atlas of Fidon et al. 2021."""

from pathlib import Path

import numpy as np

from ....proto import FileFormatError, Refused
from ....tracker.image.image import Image
from ..nifti.file import is_nifti_path
from .landmarks import read_single_volume

_MAX_TISSUE_LABEL = 8


def read_brain_segmentations(directory: Path) -> list[Image]:
    """Return a uint8 label image for each NIfTI file in `directory`.

    Each file must be in the standard anatomical orientation, with label 0 outside the inner surface of the skull.
    """
    segmentations = []
    for path in sorted(filter(is_nifti_path, directory.iterdir())):
        volume = read_single_volume(directory, path.name)
        if not volume.data.any() or not np.isin(volume.data, range(_MAX_TISSUE_LABEL + 1)).all():
            raise FileFormatError(
                f"{path} is not a brain segmentation: "
                f"its voxels must be integers from 0 to {_MAX_TISSUE_LABEL}, and not all 0"
            )
        segmentations.append(Image(volume.data.astype(np.uint8), volume.lps_from_voxel))
    if not segmentations:
        raise Refused(f"{directory} contains no brain segmentation in NIfTI format")
    return segmentations
