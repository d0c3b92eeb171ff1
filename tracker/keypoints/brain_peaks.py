"""Head candidates: peaks of the brain heatmap, each with the orientation predicted by the vector fields."""

from typing import NamedTuple

import numpy as np

from ...proto import Volume
from ...proto.keypoints import BRAIN
from ...proto.transforms import find_nearest_rotation, make_affine
from ..image.ghosts import is_nyquist_ghost
from . import channels
from .config import KEYPOINT_CONFIG
from .network_outputs import NetworkOutputs, sample_vector_field

_BRAIN_CLASS = channels.CLASS_OF_KEYPOINT[BRAIN]


class BrainPeak(NamedTuple):
    """One candidate head."""

    lps_from_head: np.ndarray
    """(4, 4) rigid transform, with its origin at the peak."""
    mass: float
    """The heatmap probability summed around the peak."""


def find_brain_peaks(outputs: NetworkOutputs) -> list[BrainPeak]:
    """Return the brain peaks in `outputs` by descending mass, including weak ones for the head network to validate."""
    masses, positions_mm = outputs.mass[_BRAIN_CLASS], outputs.peaks_mm[_BRAIN_CLASS]
    top_indices = np.argsort(-masses)[: KEYPOINT_CONFIG.max_brain_peak_count]
    return [
        BrainPeak(_estimate_head_pose(outputs, positions_mm[index]), float(masses[index]))
        for index in top_indices
        if masses[index] > KEYPOINT_CONFIG.min_brain_peak_mass
    ]


def suppress_ghost_peaks(outputs: NetworkOutputs, volume: Volume) -> None:
    """Zero the mass of each brain peak in `outputs` that is a Nyquist ghost in `volume`, which would mimic a twin."""
    for index in np.flatnonzero(outputs.mass[_BRAIN_CLASS] > KEYPOINT_CONFIG.min_brain_peak_mass):
        if is_nyquist_ghost(volume, outputs.peaks_mm[_BRAIN_CLASS, index]):
            outputs.mass[_BRAIN_CLASS, index] = 0


def _estimate_head_pose(outputs: NetworkOutputs, brain_mm: np.ndarray) -> np.ndarray:
    posterior = sample_vector_field(outputs, channels.HEAD_BACK, *brain_mm)
    superior = sample_vector_field(outputs, channels.HEAD_UP, *brain_mm)
    # The left axis is not predicted. The nearest proper rotation supplies it.
    rotation = find_nearest_rotation(np.transpose([np.zeros(3), posterior, superior]))
    return make_affine(rotation, brain_mm)
