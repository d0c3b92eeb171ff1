"""Construction of the header for the NIfTI files that fetaltrack writes."""

import nibabel
import numpy as np

from ....proto.transforms import LPS_FROM_RAS


def build_nifti_header(
    shape: tuple[int, ...], dtype: type, lps_from_voxel: np.ndarray, tr_s: float | None, space: str = "scanner"
) -> nibabel.Nifti1Header:
    """Return a NIfTI-1 header, in millimetres and seconds, for an image of `shape` with voxels of type `dtype`.

    `shape` is (i, j, k) or (i, j, k, time points). The (4, 4) affine `lps_from_voxel` is converted to RAS and stored
    as both sform and qform, with the transform code `space` ("scanner" or "aligned"). `tr_s` is stored as the time
    step, or 0 if it is None.
    """
    ras_from_voxel = LPS_FROM_RAS @ lps_from_voxel  # LPS_FROM_RAS is its own inverse
    header = nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(dtype)
    header.set_sform(ras_from_voxel, space)
    header.set_qform(ras_from_voxel, space)
    header["pixdim"][4] = tr_s or 0
    header.set_xyzt_units("mm", "sec")
    return header
