"""Peak extraction from synthetic heatmaps."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit

from fetaltrack.tracker.keypoints.peaks import find_top_peaks


def make_heatmap_logits(centres, masses):
    """Return (1, 24, 12, 12) logits with a Gaussian peak of the given mass at each centre."""
    voxels = np.moveaxis(np.indices((24, 12, 12)), 0, -1)
    gaussians = [np.exp(-np.square(voxels - centre).sum(-1) / (2 * 0.6**2)) for centre in centres]
    probability = sum(mass * gaussian / gaussian.sum() for mass, gaussian in zip(masses, gaussians, strict=True))
    return logit(1e-9 + probability)[None].astype(np.float32)


@given(st.integers(0, 10**6))
def test_peaks_are_sorted_by_mass_with_sub_voxel_positions(seed):
    rng = np.random.default_rng(seed)
    true_centres = rng.random((3, 3)) + [[3, 5, 5], [11, 5, 5], [19, 5, 5]]
    true_masses = rng.permutation([0.2, 0.5, 1.0])

    positions, masses = find_top_peaks(make_heatmap_logits(true_centres, true_masses), 2)

    top_indices = np.argsort(-true_masses)[:2]
    np.testing.assert_allclose(positions[0], true_centres[top_indices], atol=0.03)
    np.testing.assert_allclose(masses[0], true_masses[top_indices], rtol=0.05)


def test_plateau_gives_one_peak():
    _, masses = find_top_peaks(make_heatmap_logits([[5.5, 5.5, 5.5]], [1.0]), 3)
    assert np.count_nonzero(masses) == 1
