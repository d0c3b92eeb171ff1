"""The repeatability benchmark."""

import numpy as np
import pytest

from fetaltrack.proto.keypoints import ANKLE_L, KNEE_L, WRIST_L
from fetaltrack.tools.evaluation.repeatability import (
    KeypointEstimate,
    ScanEstimates,
    summarize_repeatability,
    track_rotated_copies,
)
from fetaltrack.tools.io.labels.landmarks import LabelledScan


def test_disagreements_are_counted_only_if_confident_and_bones_only_within_an_exam():
    original = KeypointEstimate(np.random.default_rng(0).uniform(0, 200, (16, 3)), np.ones(16, bool))
    changed_mm = original.keypoints_mm.copy()
    shank_mm = changed_mm[ANKLE_L] - changed_mm[KNEE_L]
    changed_mm[ANKLE_L] += 12 * shank_mm / np.linalg.norm(shank_mm)
    changed_mm[WRIST_L] += 50
    changed = KeypointEstimate(changed_mm, np.arange(16) != WRIST_L)
    scans = [ScanEstimates("a", original, [original, changed]), ScanEstimates("a", changed, [])]
    rows = summarize_repeatability([*scans, ScanEstimates("b", original, [])])
    assert rows["ankle"] == pytest.approx(
        {"comparisons": 4, "repeatable": 0.75, "confident_disagreement": 0.25, "bone_pairs": 2, "bone_difference_mm": 6}
    )
    assert [rows["wrist"][name] for name in ("repeatable", "confident_disagreement", "bone_pairs")] == [0.75, 0, 1]
    assert rows["all"]["repeatable"] == 24 / 26


def test_an_unlabelled_simulated_fetus_is_repeatable(tracker, sample):
    scan = LabelledScan(sample[0], "a", None, np.full((16, 3), np.nan), np.zeros(16, bool), np.zeros(16, bool))
    assert summarize_repeatability([track_rotated_copies(tracker, scan, 1)])["all"]["repeatable"] > 0.8
