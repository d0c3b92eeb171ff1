"""Test-time augmentation."""

import numpy as np

from fetaltrack.engines.runtimes.augmentation import TestTimeAugmentationEngine


class EquivariantEngine:
    """Returns the image as its heatmap and the image gradient as its vector field."""

    name = "gradient"

    def infer(self, image):
        return image[None], np.array(np.gradient(image))


def test_all_48_augmentations_are_inverted_exactly():
    image = np.random.default_rng(0).random((8, 16, 24), np.float32)
    averaged_outputs = TestTimeAugmentationEngine(EquivariantEngine(), 48).infer(image)
    for actual, expected in zip(averaged_outputs, EquivariantEngine().infer(image), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
