"""Detection and correction of image headers that stay constant while the scanner moves the field of view.

With such headers, a prescribed shift makes the head appear to move back, so the feedback loop oscillates. The evidence
is that the whole image, including the mother, moves opposite to each prescribed step of the field of view.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.ndimage import map_coordinates

from ...proto import Volume
from ...proto.control import HeaderGeometry
from ...proto.transforms import transform_points

# The positions at which two volumes are compared, as fractions of the field of view. They lie between voxel centres,
# so that interpolation averages the noise equally under both hypotheses.
_SAMPLE_FRACTIONS = np.random.default_rng(0).random((2000, 3))
_SAMPLE_OCTANTS = (_SAMPLE_FRACTIONS > 0.5) @ np.array([1, 2, 4])
# This many samples are compared first. They usually suffice to show that the field of view has not moved.
_SCREENING_SAMPLE_COUNT = 200
# A region with fewer samples in both volumes gives no evidence.
_MIN_SAMPLE_COUNT = 100
# A smaller mean displacement of the samples is not tested. It is the default tolerance of a slice's position.
_MIN_STEP_MM = 3.0
# A hypothesis wins if its dissimilarity, which is 1 minus the correlation, is below this fraction of the other's.
_MAX_DISSIMILARITY_RATIO = 0.7
# Headers are stale once the steps that the image followed outnumber those that it did not follow by this count. One
# step is not enough, because a mother or a phantom can move and return.
_STALE_EVIDENCE_COUNT = 2
# Headers that differ by less than this, in mm, are the same.
_HEADER_TOLERANCE_MM = 1e-3
_FIXED_MODES: tuple[HeaderGeometry, ...] = "fixed_shifted", "fixed_rigid"


class HeaderGeometryMonitor:
    """Follows the motion that the sequence was told to apply to the field of view of one series.

    A motion is a (4, 4) map from the position that a header states to the true position.
    """

    def __init__(self) -> None:
        self._previous_volume: Volume | None = None
        """The previous volume, with its header as received."""
        self._earlier_volume: Volume | None = None
        """The volume before that, if it has the same header."""
        self._applied_motions = dict.fromkeys(_FIXED_MODES, np.eye(4))
        """By mode: the motion of the previous volume."""
        self._prescribed_motions = dict(self._applied_motions)
        """By mode: the motion of the next volume."""
        self._evidence_count = 0
        self._deferred_comparison: Callable[[], None] | None = None

    @property
    def is_stale(self) -> bool:
        """True from the detection of constant headers until a header changes or `clear_evidence` is called."""
        return self._evidence_count >= _STALE_EVIDENCE_COUNT

    def clear_evidence(self) -> None:
        """Withdraw the detection, as after a new plan."""
        self._evidence_count = 0
        self._deferred_comparison = None

    def update_evidence(self) -> None:
        """Run the comparison that `correct_volume` has deferred, if there is one."""
        compare_volumes, self._deferred_comparison = self._deferred_comparison, None
        if compare_volumes:
            compare_volumes()

    def correct_volume(self, volume: Volume, mode: HeaderGeometry, is_phantom: bool) -> Volume:
        """Return `volume`, with the applied motion added to its geometry if `mode` states that headers are constant.

        With the mode "actual", update `is_stale`. If `is_phantom`, no background shows which motion was applied.
        """
        self.update_evidence()
        previous, self._previous_volume = self._previous_volume, volume
        earlier, self._earlier_volume = self._earlier_volume, previous
        if previous is None or not _has_same_header(volume, previous):
            self._earlier_volume = None
            self._reset_motions()
            return volume
        if mode == "actual":
            if not self.is_stale:
                steps = [self._get_step(mode) for mode in _FIXED_MODES]
                self._deferred_comparison = partial(self._count_evidence, volume, previous, earlier, steps)
            if self._evidence_count >= 0:  # from a lower count, one volume cannot change `is_stale`
                self.update_evidence()
            self._applied_motions = dict(self._prescribed_motions)
            return volume
        self.clear_evidence()
        # A sequence that missed the last reply has not moved its field of view.
        if is_phantom or _compare_with_step(volume, previous, self._get_step(mode)) >= 0:
            self._applied_motions = dict(self._prescribed_motions)
        return replace(volume, lps_from_voxel=self._applied_motions[mode] @ volume.lps_from_voxel)

    def record_prescription(self, mode: HeaderGeometry, motion: np.ndarray) -> None:
        """Record the (4, 4) `motion` of the next field of view for a sequence that applies prescriptions in `mode`."""
        self._prescribed_motions[mode] = motion

    def _reset_motions(self) -> None:
        self._applied_motions = dict.fromkeys(_FIXED_MODES, np.eye(4))
        self._prescribed_motions = dict(self._applied_motions)
        self.clear_evidence()

    def _count_evidence(
        self, volume: Volume, previous: Volume, earlier: Volume | None, steps: list[np.ndarray]
    ) -> None:
        """Update the evidence count from the consecutive volumes `earlier`, `previous` and `volume`.

        `steps` holds the (4, 4) motion that each mode prescribed after `previous`.
        """
        results = [_compare_with_step(volume, previous, step) for step in steps]
        increment = 1 if 1 in results else min(results)
        # If the fetus alone caused the step, the mother had no displacement to return from, so one step is enough.
        if increment > 0 and earlier and _compare_with_step(earlier, previous, steps[results.index(1)]) < 0:
            increment = _STALE_EVIDENCE_COUNT
        self._evidence_count = max(self._evidence_count + increment, -_STALE_EVIDENCE_COUNT)

    def _get_step(self, mode: HeaderGeometry) -> np.ndarray:
        """Return the (4, 4) motion of the field of view that was prescribed after the previous volume in `mode`."""
        return np.linalg.solve(self._applied_motions[mode], self._prescribed_motions[mode])


def _has_same_header(volume: Volume, previous: Volume) -> bool:
    difference_mm = np.abs(volume.lps_from_voxel - previous.lps_from_voxel).max()
    return volume.data.shape == previous.data.shape and difference_mm < _HEADER_TOLERANCE_MM


def _compare_with_step(volume: Volume, previous: Volume, step: np.ndarray) -> int:
    """Return 1 if `volume` shows `previous` from a field of view moved by `step` (4, 4), -1 if unmoved, or else 0."""
    voxel_step = np.linalg.solve(volume.lps_from_voxel, step @ volume.lps_from_voxel)
    screening_voxels = _SAMPLE_FRACTIONS[:_SCREENING_SAMPLE_COUNT] * (np.array(volume.data.shape) - 1)
    displacements_mm = (transform_points(voxel_step, screening_voxels) - screening_voxels) * volume.voxel_mm
    if np.linalg.norm(displacements_mm, axis=1).mean() < _MIN_STEP_MM:
        return 0
    if _select_hypothesis(_sample_volumes(volume, previous, voxel_step, _SCREENING_SAMPLE_COUNT)[0]) < 0:
        return -1
    samples, octants = _sample_volumes(volume, previous, voxel_step, len(_SAMPLE_FRACTIONS))
    result = _select_hypothesis(samples)
    # Breathing can move most of the image back and forth, but unlike a moved field of view, it leaves a part still.
    if result > 0 and any(_select_hypothesis(samples[:, octants == octant]) < 0 for octant in range(8)):
        return 0
    return result


def _sample_volumes(
    volume: Volume, previous: Volume, voxel_step: np.ndarray, sample_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return (3, N) intensities and their (N,) octants, at up to `sample_count` positions that both volumes contain.

    The rows are `volume`, `previous` at the positions moved by `voxel_step` (4, 4), and `previous` unmoved.
    """
    last_voxel = np.array(volume.data.shape) - 1
    voxels = _SAMPLE_FRACTIONS[:sample_count] * last_voxel
    moved_voxels = transform_points(voxel_step, voxels)
    is_inside = np.all((moved_voxels >= 0) & (moved_voxels <= last_voxel), axis=1)
    samples = [
        map_coordinates(data, positions[is_inside].T, output=float, order=1)
        for data, positions in ((volume.data, voxels), (previous.data, moved_voxels), (previous.data, voxels))
    ]
    return np.array(samples), _SAMPLE_OCTANTS[:sample_count][is_inside]


def _select_hypothesis(samples: np.ndarray) -> int:
    """Return 1 if row 0 of the (3, N) `samples` resembles row 1 clearly more than row 2, -1 if less, or else 0."""
    if samples.shape[1] < _MIN_SAMPLE_COUNT or np.ptp(samples, axis=1).min() == 0:
        return 0
    centred = samples - samples.mean(1, keepdims=True)
    products = centred @ centred.T
    moved_dissimilarity, unmoved_dissimilarity = 1 - products[0, 1:] / np.sqrt(products[0, 0] * products.diagonal()[1:])
    if moved_dissimilarity < _MAX_DISSIMILARITY_RATIO * unmoved_dissimilarity:
        return 1
    return -1 if unmoved_dissimilarity < _MAX_DISSIMILARITY_RATIO * moved_dissimilarity else 0
