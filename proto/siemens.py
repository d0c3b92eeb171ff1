"""Conversion of a slice to the Siemens convention. clients/c/siemens/siemens.c implements the same conversion."""

from typing import NamedTuple

import numpy as np

from .transforms import normalize_vectors


class SiemensSlice(NamedTuple):
    """A slice as a Siemens sequence specifies it. Vectors are (sagittal, coronal, transverse), which equals LPS."""

    position_mm: np.ndarray
    """The (3,) centre of the slice, relative to the isocentre."""
    normal: np.ndarray
    """The (3,) unit normal. Its largest component is positive, so it may oppose the prescribed slice direction."""
    in_plane_rad: float
    """The rotation of the phase-encoding direction from its default for this normal."""


def siemens_slice(
    centre_mm: np.ndarray, phase: np.ndarray, normal: np.ndarray, isocentre_mm: np.ndarray
) -> SiemensSlice:
    """Convert the slice at `centre_mm` with the unit directions `phase` and `normal` to the Siemens convention.

    These three and the scanner's `isocentre_mm` are (3,) arrays in LPS.
    """
    normal = normal * np.sign(normal[_find_dominant_axis(normal)])
    default_phase = compute_phase_direction(normal, 0.0)
    in_plane_rad = np.arctan2(-phase @ np.cross(normal, default_phase), phase @ default_phase)
    return SiemensSlice(centre_mm - isocentre_mm, normal, float(in_plane_rad))


def compute_phase_direction(normal: np.ndarray, in_plane_rad: float) -> np.ndarray:
    """Return the (3,) phase-encoding direction in LPS of a Siemens slice with the (3,) `normal` and `in_plane_rad`.

    A sequence may reverse this direction internally.
    """
    sagittal, coronal, transverse = normal
    default_phase_by_axis = [(-coronal, sagittal, 0), (coronal, -sagittal, 0), (0, transverse, -coronal)]
    default_phase = normalize_vectors(np.array(default_phase_by_axis[_find_dominant_axis(normal)], float))
    return np.cos(in_plane_rad) * default_phase - np.sin(in_plane_rad) * np.cross(normal, default_phase)


def _find_dominant_axis(normal: np.ndarray) -> int:
    """Return the axis of the largest component of `normal`. Ties go to transverse first, then to coronal."""
    return 2 - int(np.abs(normal[::-1]).argmax())
