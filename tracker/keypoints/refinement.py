"""Keypoint refinement by a small network that reads high-resolution patches in a canonical orientation."""

import numpy as np

from ...engines import BatchSizes, Runner
from ..image.image import Image
from .channels import CLASS_OF_KEYPOINT
from .config import KEYPOINT_CONFIG
from .patches import REFINED_KEYPOINTS, compute_patch_axes, extract_patches

REFINED_INDICES = np.arange(len(CLASS_OF_KEYPOINT))[REFINED_KEYPOINTS]
"""The indices of the keypoints that can be refined."""
REFINEMENT_BATCH_SIZES = BatchSizes(exported=len(REFINED_INDICES), compiled=(2, 5))
"""On a CPU, larger batches are hardly faster for each keypoint."""


class KeypointRefiner:
    """Applies the refinement `network` (`close_up.onnx`), which must accept batches of 1 to 15 keypoints."""

    def __init__(self, network: Runner) -> None:
        self._network = network

    def predict_offsets(
        self, normalized_image: Image, keypoints_mm: np.ndarray, indices: np.ndarray = REFINED_INDICES
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predict corrections to the rows `indices` of the (16, 3) LPS `keypoints_mm` from `normalized_image`.

        Return the (indices, 3) offsets and the (indices,) predicted errors after applying them, both in mm. An offset
        is zero if its keypoint, or one that defines its patch axes, is NaN.
        """
        axes = compute_patch_axes(keypoints_mm)[indices]
        centres_mm = keypoints_mm[indices]
        is_undefined = np.isnan(axes).any((1, 2)) | np.isnan(centres_mm).any(1)
        axes[is_undefined] = 0
        centres_mm[is_undefined] = 0
        patches = extract_patches(normalized_image, centres_mm, axes)
        (predictions,) = self._network.run(patches, CLASS_OF_KEYPOINT[indices])
        patch_offsets_mm, log_errors = predictions[:, :3], predictions[:, 3]
        return np.einsum("nij,nj->ni", axes, patch_offsets_mm), np.exp(log_errors)

    def refine_keypoints(
        self, normalized_image: Image, keypoints_mm: np.ndarray, indices: np.ndarray = REFINED_INDICES
    ) -> np.ndarray:
        """Return a copy of the (16, 3) LPS `keypoints_mm`, with the rows `indices` corrected from `normalized_image`.

        An offset shrinks towards zero as its predicted error grows, which is common at wrists and ankles in real scans.
        """
        offsets_mm, predicted_errors_mm = self.predict_offsets(normalized_image, keypoints_mm, indices)
        relative_errors = predicted_errors_mm[:, None] / KEYPOINT_CONFIG.refinement_half_weight_error_mm
        refined_mm = keypoints_mm.copy()
        refined_mm[indices] += offsets_mm / (1 + relative_errors**4)
        return refined_mm
