"""Reading of one NIfTI file and its BIDS sidecar, one volume at a time, with geometry in LPS millimetres."""

import gzip
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from math import prod
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.openers import ImageOpener

from ....proto import FileFormatError
from ....proto.limits import check_shape
from ....proto.transforms import LPS_FROM_RAS, normalize_vectors, transform_points
from ..assembly.scanner_image import parse_patient_position
from ..errors import wrap_errors
from .sidecars import list_sidecars, read_json_object
from .timing import read_timing

log = logging.getLogger(__name__)

NIFTI_SUFFIXES = (".nii", ".nii.gz")
# The bit mask and the codes of the space unit in xyzt_units. Undefined codes occur, and are treated as unknown.
_SPACE_UNIT_MASK, _MM_PER_SPACE_UNIT = 0b000111, {1: 1000.0, 3: 0.001}
# The space allowed for the header and its extensions when a compressed file is read to its end.
_MAX_HEADER_BYTES = 2**26
_SCANNER_TRANSFORM_CODE = 1
_ORTHONORMALITY_TOLERANCE = 1e-4  # ITK rejects an sform whose direction cosines deviate by more.
_MAX_QFORM_DIFFERENCE_MM = 0.1  # A larger distance between the qform and sform positions of a corner is reported.


def is_nifti_path(path: Path) -> bool:
    """Return True if `path` ends in `.nii` or `.nii.gz`, ignoring case."""
    return path.name.lower().endswith(NIFTI_SUFFIXES)


def get_nifti_stem(path: Path) -> str:
    """Return the name of the file or directory `path`, as valid UTF-8 and without a `.nii` or `.nii.gz` suffix."""
    name = path.absolute().name.encode(errors="replace").decode()
    return re.sub(r"\.nii(\.gz)?$", "", name, flags=re.IGNORECASE)


def get_natural_sort_key(path: Path) -> list[str | int]:
    """Return a sort key that compares the digits in the name of `path` numerically, so that f9 precedes f10."""
    tokens = re.split(r"([0-9]+)", get_nifti_stem(path).lower())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def replace_non_finite_voxels(data: np.ndarray) -> np.ndarray:
    """Return `data` itself if it is finite, and otherwise a copy with 0 for NaN and infinity, as reslicing leaves."""
    is_finite = data.dtype.kind != "f" or np.isfinite(data).all()
    return data if is_finite else np.nan_to_num(data, nan=0, posinf=0, neginf=0)


class NiftiFile:
    """A NIfTI volume or series, in the file's own axis order. The constructor validates the header."""

    def __init__(self, path: Path) -> None:
        """Read the header of `path`, and the BIDS sidecars that apply to it."""
        self.path = path
        with self._wrap_read_errors():
            image = nibabel.load(path)
        if not isinstance(image, nibabel.Nifti1Image):
            raise FileFormatError(f"{path} is not a NIfTI file")
        header = image.header
        if not (header["sform_code"] or header["qform_code"]):
            raise FileFormatError(f"{path} has no orientation, so left and right are unknown; set its sform or qform")
        # Some converters store time on the fifth axis, so any single axis after the third is accepted as time.
        if image.ndim < 3 or min(image.shape) < 1 or sum(size > 1 for size in image.shape[3:]) > 1:
            raise FileFormatError(f"{path} has shape {image.shape}, but must be a 3D volume or a 4D series")
        if image.get_data_dtype().kind not in "iufc":
            raise FileFormatError(f"{path} has voxels of type {image.get_data_dtype()}, but they must be numeric")
        self._data_bytes = prod(image.shape) * image.get_data_dtype().itemsize
        self._image_class = type(image)
        size_i, size_j, size_k, *other_sizes = image.shape
        self.shape = size_i, size_j, size_k
        self.volume_count = prod(other_sizes)
        mm_per_unit = _MM_PER_SPACE_UNIT.get(int(header["xyzt_units"]) & _SPACE_UNIT_MASK, 1.0)
        lps_from_world = np.diag([mm_per_unit] * 3 + [1]) @ LPS_FROM_RAS
        self.lps_from_voxel = lps_from_world @ image.affine
        self.itk_from_lps = self._compute_itk_from_lps(header, lps_from_world)

        metadata: dict[str, Any] = {}
        for sidecar_path in list_sidecars(path, get_nifti_stem(path)):
            metadata |= read_json_object(sidecar_path)
        with wrap_errors(f"a BIDS sidecar of {path} is not valid"):
            self.timing = read_timing(path, header, metadata, self.volume_count)
        self.patient_position = parse_patient_position(metadata.get("PatientPosition"))

    def read_voxels(self, indices: Iterable[int] | None = None) -> Iterator[np.ndarray]:
        """Yield the (i, j, k) array of each volume in `indices` (default: all).

        Complex data yields its magnitude, and NaN or infinite voxels are replaced by 0.
        """
        has_warned = False
        # The file stays open between volumes. Otherwise a .gz would be decompressed from its start for each one.
        with self._wrap_read_errors(), ImageOpener(str(self.path)) as file:
            check_shape(self.shape)
            self._verify_checksum()
            voxels = self._image_class.from_stream(file.fobj).dataobj
            for index in range(self.volume_count) if indices is None else indices:
                time_indices = [index if size > 1 else 0 for size in voxels.shape[3:]]
                data = np.asarray(voxels[:, :, :, *time_indices])
                magnitude = np.abs(data) if np.iscomplexobj(data) else data
                finite_magnitude = replace_non_finite_voxels(magnitude)
                if finite_magnitude is not magnitude and not has_warned:
                    log.warning("%s has NaN or infinite voxels; they are read as 0", self.path)
                    has_warned = True
                yield finite_magnitude

    def _compute_itk_from_lps(self, header: nibabel.Nifti1Header, lps_from_world: np.ndarray) -> np.ndarray:
        """Return `FileGrid.itk_from_lps`, and log a warning if the qform and the sform of `header` differ.

        nibabel and fetaltrack prefer the sform. ITK prefers it only if it is orthogonal and has the scanner code.
        """
        if header["sform_code"] and header["qform_code"]:
            with suppress(ValueError), np.errstate(all="ignore"):  # an invalid qform or a singular sform
                qform_from_lps = lps_from_world @ header.get_qform() @ np.linalg.inv(self.lps_from_voxel)
                corners_mm = transform_points(self.lps_from_voxel, np.array([*np.ndindex(2, 2, 2)]) * self.shape)
                distance_mm = np.linalg.norm(transform_points(qform_from_lps, corners_mm) - corners_mm, axis=1).max()
                if distance_mm > _MAX_QFORM_DIFFERENCE_MM:
                    message = "%s: its qform and sform differ by up to %.1f mm; poses refer to the sform"
                    log.warning(message, self.path, distance_mm)
                    directions = normalize_vectors(self.lps_from_voxel[:3, :3].T)
                    is_orthogonal = np.allclose(directions @ directions.T, np.eye(3), atol=_ORTHONORMALITY_TOLERANCE)
                    if not (is_orthogonal and header["sform_code"] == _SCANNER_TRANSFORM_CODE):
                        return qform_from_lps
        return np.eye(4)

    def _verify_checksum(self) -> None:
        """Decompress a `.gz` file to its end, so that a CRC error is raised before any volume is used.

        A truncated file has no checksum, and its complete volumes are still read.
        """
        if self.path.suffix.lower() == ".gz":
            with gzip.open(self.path) as file, suppress(EOFError):
                file.seek(self._data_bytes + _MAX_HEADER_BYTES)

    def _wrap_read_errors(self) -> AbstractContextManager[None]:
        return wrap_errors(f"{self.path} cannot be read as NIfTI")
