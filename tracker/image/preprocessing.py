"""The preprocessing of a whole volume, which tracking and training share."""

from typing import NamedTuple

from .bias_field import correct_bias_field
from .image import Image
from .slice_artefacts import correct_slice_artefacts


class PreprocessedImage(NamedTuple):
    """A normalized image, and whether any of its slices had to be corrected."""

    image: Image
    has_slice_artefacts: bool


def preprocess_image(image: Image) -> PreprocessedImage:
    """Correct the slice artefacts and the bias field of `image`, whose slices lie along k, and normalize it."""
    data = correct_slice_artefacts(image.data)
    return PreprocessedImage(correct_bias_field(Image(data, image.lps_from_voxel)), data is not image.data)
