"""Sparse transfer of heatmaps. Keypoint heatmaps are nearly empty, so a GPU returns only the top-k voxels of each.

The body mask and the vector fields are transferred in full. Limb tracing samples the fields at arbitrary positions,
and they are only a third of the size of the heatmaps.
"""

import numpy as np

from .. import Runner

TOP_K = 768  # voxels transferred per heatmap
_BACKGROUND_LOGIT = -20.0  # the value of all other voxels


class SparseEngine:
    """Reconstructs dense heatmaps from a `runner` that returns top-k logits, their indices, the mask and the fields."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.name = runner.name
        self._logits = np.empty(0, np.float32)
        self._written_indices = np.empty(0, int)

    def infer(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the heatmap logits and the vector fields for the (i, j, k) `image`, valid until the next call."""
        top_logits, top_indices, mask_logits, fields = self._runner.run(image[None, None])
        class_count, voxel_count = len(top_logits), mask_logits.size
        shape = (class_count + 1, *mask_logits.shape[-3:])
        if self._logits.shape == shape:
            # Reset only the voxels of the previous call. Filling the array would take longer than the inference.
            self._logits.flat[self._written_indices] = _BACKGROUND_LOGIT
        else:
            self._logits = np.full(shape, _BACKGROUND_LOGIT, np.float32)
        # The slices drop the padding that a heatmap with fewer than TOP_K voxels has.
        channel_offsets = voxel_count * np.arange(class_count)[:, None]
        self._written_indices = top_indices[:, :voxel_count].astype(int) + channel_offsets
        self._logits.flat[self._written_indices] = top_logits[:, :voxel_count]
        self._logits[-1] = mask_logits[0, 0]
        return self._logits, fields[0]
