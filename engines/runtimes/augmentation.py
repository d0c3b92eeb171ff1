"""Test-time augmentation: averaging an engine's outputs over axis permutations and reflections of the image."""

from itertools import permutations

import numpy as np
from scipy.special import expit, logit

from .. import MAX_SYMMETRY_COUNT, Engine

# The 48 symmetries of a cube, as (axis order, axis signs). They are ordered so that every prefix is a diverse subset.
_CYCLIC_AXIS_ORDERS = [(0, 1, 2), (1, 2, 0), (2, 0, 1)]
_AXIS_ORDERS = [*_CYCLIC_AXIS_ORDERS, *(order for order in permutations(range(3)) if order not in _CYCLIC_AXIS_ORDERS)]
_AXIS_SIGNS = [(1, 1, 1), (-1, -1, -1), (1, -1, -1), (-1, 1, 1), (1, -1, 1), (-1, 1, -1), (1, 1, -1), (-1, -1, 1)]
# Cycling through 6 orders and 8 signs repeats after 24 steps, so the second half advances the order by one.
_AUGMENTATIONS = [
    (_AXIS_ORDERS[(index + index // 24) % 6], np.array(_AXIS_SIGNS[index % 8])) for index in range(MAX_SYMMETRY_COUNT)
]


class TestTimeAugmentationEngine:
    """Averages `engine` over `augmentation_count` symmetries of the input, at most 48.

    The network is not exactly equivariant, so its errors differ between symmetries and partly cancel.
    """

    __test__ = False  # stops pytest from collecting this class because of its name

    def __init__(self, engine: Engine, augmentation_count: int) -> None:
        self._engine = engine
        self._augmentations = _AUGMENTATIONS[:augmentation_count]
        self.name = f"{engine.name} x {len(self._augmentations)} augmentations"

    def infer(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the logits of the mean heatmap probabilities and the mean vector fields for the (i, j, k) `image`."""
        probability_sum = field_sum = np.zeros(1, np.float32)
        for axis_order, signs in self._augmentations:
            flipped_axes = tuple(axis - 3 for axis in range(3) if signs[axis] < 0)  # counted from the last axis
            augmented_image = np.ascontiguousarray(np.flip(image, flipped_axes).transpose(axis_order))
            logits, fields = self._engine.infer(augmented_image)

            # Invert the augmentation. For vector fields, it also applies to the vector components.
            inverse_order = np.argsort(axis_order)
            probability_sum = probability_sum + np.flip(expit(logits).transpose(0, *(inverse_order + 1)), flipped_axes)
            vectors = fields.reshape(-1, 3, *fields.shape[1:])
            vectors = vectors[:, inverse_order].transpose(0, 1, *(inverse_order + 2))
            field_sum = field_sum + np.flip(vectors, flipped_axes) * signs.astype(np.float32)[:, None, None, None]
        mean_logits = logit(probability_sum / len(self._augmentations))
        mean_fields = field_sum.reshape(-1, *field_sum.shape[2:]) / len(self._augmentations)
        return np.ascontiguousarray(mean_logits), np.ascontiguousarray(mean_fields)
