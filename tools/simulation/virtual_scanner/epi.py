"""A virtual fMRI or diffusion sequence, whose field of view can be moved and rotated between volumes."""

from dataclasses import replace

import numpy as np

from ....proto import Volume
from ....proto.keypoints import BRAIN
from ....proto.transforms import normalize_vectors
from ....tracker.body.growth import compute_growth_scales
from ..diffusion import DiffusionModel
from ..exam import make_centred_grid
from ..series import SimulatedSeries

# A brain slab of 192 x 192 x 144 mm.
_SHAPE = 64, 64, 48
_VOXEL_MM = 3.0


class EpiScanner:
    """Acquires EPI volumes of the fetus in `series`, initially centred on its brain."""

    def __init__(self, series: SimulatedSeries) -> None:
        self._series = series
        self._initial_lps_from_voxel = make_centred_grid(series.poses_mm[0, BRAIN], _SHAPE, np.full(3, _VOXEL_MM))
        self._rng = np.random.default_rng(0)

    def acquire_volume(self, index: int, now_from_reference: np.ndarray, b_value: float = 0) -> Volume:
        """Return volume `index`, with the rigid LPS transform `now_from_reference` (4, 4) applied to the initial slab.

        A positive `b_value`, in s/mm², adds diffusion weighting along a random direction.
        """
        scan = self._series.acquire_image(index, _SHAPE, now_from_reference @ self._initial_lps_from_voxel)
        image = scan.image
        if b_value:
            model = DiffusionModel(replace(scan, head_scale=compute_growth_scales(self._series.weeks).head))
            image = model.compute_weighted_image(b_value, normalize_vectors(self._rng.normal(size=3)))
        return Volume(self._series.name, index, image.data, image.lps_from_voxel, self._series.protocol.tr_s)
