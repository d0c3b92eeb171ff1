"""Detects a head that can be an alias: fold-over shows anatomy outside the field of view at its opposite side."""

import numpy as np

from ...proto import Volume
from ...proto.transforms import transform_points

_IN_PLANE_AXES = 0, 1
_EDGE_ZONE_FRACTION = 0.3  # of the field of view, at each edge
_PATCH_RADIUS_MM = 60.0
_MIN_EDGE_SIGNAL = 0.25  # relative to the signal in the plane through the brain
_MIN_EDGE_CORRELATION = 0.5


def is_aliased_step(volume: Volume, previous_mm: np.ndarray, brain_mm: np.ndarray) -> bool:
    """Return whether the step from `previous_mm` to `brain_mm`, in LPS, is shorter across an edge of `volume`."""
    previous_voxel, brain_voxel = transform_points(
        np.linalg.inv(volume.lps_from_voxel), np.array([previous_mm, brain_mm])
    )
    return any(abs(brain_voxel[axis] - previous_voxel[axis]) > volume.data.shape[axis] / 2 for axis in _IN_PLANE_AXES)


def is_near_wrapped_edge(volume: Volume, brain_mm: np.ndarray) -> bool:
    """Return whether the brain at the LPS position `brain_mm` is near an edge of `volume` across which tissue wraps.

    With fold-over, the first and the last plane along the phase-encoding axis are neighbours in the body, so they
    have the same structure. A head near such an edge can belong to either side, and one volume cannot tell which.
    """
    shape = np.array(volume.data.shape)
    brain_voxel = transform_points(np.linalg.inv(volume.lps_from_voxel), brain_mm)
    radius_voxels = _PATCH_RADIUS_MM / volume.voxel_mm
    first, last = np.clip([brain_voxel - radius_voxels, brain_voxel + radius_voxels], 0, shape).astype(int)
    for axis in _IN_PLANE_AXES:
        if _EDGE_ZONE_FRACTION < (brain_voxel[axis] + 0.5) / shape[axis] < 1 - _EDGE_ZONE_FRACTION:
            continue
        region = [slice(start, stop) for start, stop in zip(first, last, strict=True)]
        region[axis] = slice(None)
        plane_indices = [0, -1, int(np.clip(brain_voxel[axis], 0, shape[axis] - 1))]
        low, high, central = np.moveaxis(volume.data[tuple(region)].take(plane_indices, axis), axis, 0).astype(float)
        has_tissue = min(low.mean(), high.mean()) > _MIN_EDGE_SIGNAL * central.mean()
        if has_tissue and _correlate_gradients(low, high) > _MIN_EDGE_CORRELATION:
            return True
    return False


def _correlate_gradients(first: np.ndarray, second: np.ndarray) -> float:
    """Return the cosine between the gradients of two planes, which a shared bias field hardly affects."""
    first_gradient, second_gradient = np.ravel(np.gradient(first)), np.ravel(np.gradient(second))
    norms = np.linalg.norm(first_gradient) * np.linalg.norm(second_gradient)
    return float(first_gradient @ second_gradient / norms) if norms else 0.0
