"""One inference of the keypoint network: its heatmap peaks and vector fields, in LPS coordinates."""

from typing import NamedTuple

import numpy as np
from numba import njit

from ...engines import Engine
from ...proto.transforms import transform_points
from ..image.image import Image
from ..image.sampling import interpolate_trilinear
from ..timer import StageTimer
from .channels import BODY_MASK, FIELD_STRIDE, HEATMAP_STRIDE, KEYPOINT_CLASSES, make_input_from_output
from .peaks import find_top_peaks

CANDIDATE_COUNT = 6  # peaks kept per heatmap: L = 3 of Xu et al. 2019, for each of the two sides


class NetworkOutputs(NamedTuple):
    """The outputs of the keypoint network for one image. It is a named tuple so that Numba accepts it."""

    peaks_mm: np.ndarray
    """(classes, candidates, 3) LPS positions of the heatmap peaks."""
    mass: np.ndarray
    """(classes, candidates) heatmap probability summed around each peak; zero for an unused slot."""
    logits: np.ndarray
    """(heatmaps, i, j, k) heatmap logits."""
    lps_from_heatmap: np.ndarray
    """(4, 4) affine from heatmap voxel indices to LPS mm."""
    fields: np.ndarray
    """(3 * vector fields, i, j, k) vector components along the axes of the input grid."""
    field_from_lps: np.ndarray
    """(4, 4) affine from LPS mm to vector-field voxel indices."""
    lps_from_field_axes: np.ndarray
    """(3, 3) rotation from the axes of the input grid to LPS."""

    @property
    def mask_logits(self) -> Image:
        """A copy of the body mask logits, which remains valid after the engine's next inference."""
        return Image(self.logits[BODY_MASK].copy(), self.lps_from_heatmap)


def run_keypoint_network(engine: Engine, image: Image, timer: StageTimer) -> NetworkOutputs:
    """Run `engine` on `image`, which is on the network grid, and record the stage durations in `timer`.

    The returned `logits` and `fields` are valid only until the engine's next inference.
    """
    timer.record_stage("prepare")
    logits, fields = engine.infer(image.data)
    timer.record_stage("network")
    peaks_voxels, mass = find_top_peaks(logits[: len(KEYPOINT_CLASSES)], CANDIDATE_COUNT)
    timer.record_stage("peaks")
    lps_from_heatmap = image.lps_from_voxel @ make_input_from_output(HEATMAP_STRIDE)
    return NetworkOutputs(
        peaks_mm=transform_points(lps_from_heatmap, peaks_voxels),
        mass=mass,
        logits=logits,
        lps_from_heatmap=lps_from_heatmap,
        fields=fields,
        field_from_lps=np.linalg.inv(image.lps_from_voxel @ make_input_from_output(FIELD_STRIDE)),
        lps_from_field_axes=image.lps_from_voxel[:3, :3] / image.voxel_mm,
    )


@njit(cache=True, fastmath=True)
def sample_vector_field(
    outputs: NetworkOutputs, field: int, x: float, y: float, z: float
) -> tuple[float, float, float]:
    """Return the LPS vector of vector field number `field` in `outputs` at the LPS position (`x`, `y`, `z`), in mm."""
    affine, rotation = outputs.field_from_lps, outputs.lps_from_field_axes
    i = affine[0, 0] * x + affine[0, 1] * y + affine[0, 2] * z + affine[0, 3]
    j = affine[1, 0] * x + affine[1, 1] * y + affine[1, 2] * z + affine[1, 3]
    k = affine[2, 0] * x + affine[2, 1] * y + affine[2, 2] * z + affine[2, 3]
    vector_i = interpolate_trilinear(outputs.fields[3 * field], i, j, k)
    vector_j = interpolate_trilinear(outputs.fields[3 * field + 1], i, j, k)
    vector_k = interpolate_trilinear(outputs.fields[3 * field + 2], i, j, k)
    return (
        rotation[0, 0] * vector_i + rotation[0, 1] * vector_j + rotation[0, 2] * vector_k,
        rotation[1, 0] * vector_i + rotation[1, 1] * vector_j + rotation[1, 2] * vector_k,
        rotation[2, 0] * vector_i + rotation[2, 1] * vector_j + rotation[2, 2] * vector_k,
    )


@njit(cache=True, fastmath=True, error_model="numpy")
def project_vector_field(
    outputs: NetworkOutputs, field: int, start_mm: np.ndarray, end_mm: np.ndarray, fraction: float
) -> float:
    """Return the component of vector field number `field` in `outputs` along a bone.

    The bone runs between the (3,) LPS positions `start_mm` and `end_mm`, and is sampled at `fraction` of its length.
    """
    dx, dy, dz = end_mm[0] - start_mm[0], end_mm[1] - start_mm[1], end_mm[2] - start_mm[2]
    x, y, z = start_mm[0] + fraction * dx, start_mm[1] + fraction * dy, start_mm[2] + fraction * dz
    vector_x, vector_y, vector_z = sample_vector_field(outputs, field, x, y, z)
    return (vector_x * dx + vector_y * dy + vector_z * dz) / np.sqrt(dx * dx + dy * dy + dz * dz + 1e-6)
