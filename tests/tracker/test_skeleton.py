"""The Markov random field and limb tracing, on the heatmaps and vector fields of an ideal network."""

from functools import cache

import numpy as np
import pytest

from fetaltrack.engines.networks.keypoint_network import NetworkConfig
from fetaltrack.proto.keypoints import (
    ANKLE_L,
    ANKLE_R,
    BRAIN,
    CONTRALATERAL_INDICES,
    ELBOW_L,
    EYE_L,
    EYE_R,
    KNEE_L,
    KNEE_R,
    WRIST_L,
    WRIST_R,
)
from fetaltrack.proto.transforms import make_affine
from fetaltrack.tools.simulation.motion import sample_motion
from fetaltrack.tools.training.annotations import annotate_crop
from fetaltrack.tools.training.targets import TargetRenderer
from fetaltrack.tracker.keypoints.channels import (
    CLASS_OF_KEYPOINT,
    FIELD_STRIDE,
    HEATMAP_STRIDE,
    KEYPOINT_CLASSES,
    make_input_from_output,
)
from fetaltrack.tracker.keypoints.limbs import trace_limbs
from fetaltrack.tracker.keypoints.network_outputs import CANDIDATE_COUNT, NetworkOutputs
from fetaltrack.tracker.keypoints.skeleton import CANDIDATE_AGES_WEEKS, SkeletonFinder
from fetaltrack.tracker.keypoints.validation import detect_second_head

NO_PREVIOUS_POSE = np.zeros((16, 3)), np.zeros(16)  # keypoints and confidence
FOV_MM = 336  # 112 voxels of 3 mm
LPS_FROM_INPUT = make_affine(3 * np.eye(3), np.zeros(3))


@cache
def get_target_generator():
    return TargetRenderer(112, NetworkConfig())


def sample_keypoints(body, seed, weeks=30):
    return next(sample_motion(body, weeks, np.random.default_rng(seed))) + FOV_MM / 2


def make_ideal_outputs(keypoints_mm, hidden=()):
    """Return the training targets for `keypoints_mm` as network outputs, with no peak for the `hidden` keypoints."""
    peaks_mm = np.zeros((len(KEYPOINT_CLASSES), CANDIDATE_COUNT, 3))
    mass = np.zeros((len(KEYPOINT_CLASSES), CANDIDATE_COUNT))
    for keypoint in np.random.default_rng(0).permutation([index for index in range(16) if index not in hidden]):
        channel = CLASS_OF_KEYPOINT[keypoint]
        peak_index = np.count_nonzero(mass[channel])
        peaks_mm[channel, peak_index], mass[channel, peak_index] = keypoints_mm[keypoint], 0.7
    visible_mm = np.where(np.isin(range(16), hidden)[:, None], -1e3, keypoints_mm)
    targets = get_target_generator()
    return NetworkOutputs(
        peaks_mm=peaks_mm,
        mass=mass,
        logits=np.log(targets.render_heatmaps(annotate_crop(visible_mm))[0][0].numpy() + np.float32(1e-6)),
        lps_from_heatmap=LPS_FROM_INPUT @ make_input_from_output(HEATMAP_STRIDE),
        fields=targets.render_fields(annotate_crop(keypoints_mm))[0].contiguous().numpy().reshape(-1, 28, 28, 28),
        field_from_lps=np.linalg.inv(LPS_FROM_INPUT @ make_input_from_output(FIELD_STRIDE)),
        lps_from_field_axes=np.eye(3),
    )


def add_peak(outputs, keypoint, peak_index, position_mm, mass):
    outputs.peaks_mm[CLASS_OF_KEYPOINT[keypoint], peak_index] = position_mm
    outputs.mass[CLASS_OF_KEYPOINT[keypoint], peak_index] = mass


def run_limb_tracing(body, outputs, true_keypoints_mm, absent, previous_pose=NO_PREVIOUS_POSE):
    """Trace the limbs from the true keypoints less the `absent` ones, and return the errors and the confidence."""
    keypoints_mm, confidence = true_keypoints_mm.copy(), np.full(16, 0.99)
    keypoints_mm[absent], confidence[absent] = np.nan, 0
    trace_limbs(outputs, keypoints_mm, confidence, *SkeletonFinder(body).compute_bone_priors(30), *previous_pose)
    return np.linalg.norm(keypoints_mm - true_keypoints_mm, axis=1), confidence


@pytest.mark.parametrize("seed", range(8))
def test_left_and_right_are_correct_at_any_age_and_after_reflection(body, seed):
    keypoints_mm = sample_keypoints(body, seed, weeks=24 + 2 * seed)
    mirrored_mm = (keypoints_mm * [-1, 1, 1] + [FOV_MM, 0, 0])[CONTRALATERAL_INDICES]
    for expected_mm in keypoints_mm, mirrored_mm:
        outputs = make_ideal_outputs(expected_mm)
        skeleton = SkeletonFinder(body).find_skeleton(outputs, CANDIDATE_AGES_WEEKS, *NO_PREVIOUS_POSE)
        np.testing.assert_array_equal(skeleton.keypoints_mm, expected_mm)


def test_single_peak_is_assigned_to_one_side_only(body):
    keypoints_mm = sample_keypoints(body, 1)
    hidden = [ANKLE_L, EYE_R]
    skeleton = SkeletonFinder(body).find_skeleton(make_ideal_outputs(keypoints_mm, hidden), [30], *NO_PREVIOUS_POSE)
    keypoints_mm[hidden] = np.nan
    np.testing.assert_array_equal(skeleton.keypoints_mm, keypoints_mm)


def test_bone_length_overrides_stronger_peak_and_temporal_prior(body):
    keypoints_mm = sample_keypoints(body, 2)
    outputs, previous_mm = make_ideal_outputs(keypoints_mm), keypoints_mm.copy()
    previous_mm[WRIST_L] = keypoints_mm[ELBOW_L] + 2 * (keypoints_mm[WRIST_L] - keypoints_mm[ELBOW_L])
    add_peak(outputs, WRIST_L, 2, previous_mm[WRIST_L], mass=1.0)
    skeleton = SkeletonFinder(body).find_skeleton(outputs, [30], previous_mm, np.ones(16))
    np.testing.assert_array_equal(skeleton.keypoints_mm, keypoints_mm)


@pytest.mark.parametrize("seed", range(4))
def test_wrist_without_peak_is_located_by_forearm_affinity_field(body, seed):
    keypoints_mm = sample_keypoints(body, seed)
    outputs = make_ideal_outputs(keypoints_mm)
    outputs.logits[CLASS_OF_KEYPOINT[WRIST_L]] = -7
    errors_mm, confidence = run_limb_tracing(body, outputs, keypoints_mm, [WRIST_L, WRIST_R])
    assert errors_mm[[WRIST_L, WRIST_R]].max() < 12
    assert errors_mm[KNEE_L] < 1.5
    assert confidence[KNEE_L] > 0.95 > confidence[WRIST_L]


def test_bone_length_and_temporal_prior_alone_give_low_confidence(body):
    keypoints_mm = sample_keypoints(body, 1)
    outputs = make_ideal_outputs(keypoints_mm)
    outputs.logits[CLASS_OF_KEYPOINT[ANKLE_L]] = -8.9
    outputs.fields[:] = 0
    _, confidence = run_limb_tracing(body, outputs, keypoints_mm, [ANKLE_L], (keypoints_mm, np.ones(16)))
    assert confidence[ANKLE_L] < 0.2


@pytest.mark.parametrize("seed", range(4))
def test_hidden_leg_is_not_traced_onto_contralateral_leg(body, seed):
    keypoints_mm = sample_keypoints(body, seed)
    hidden = [KNEE_L, ANKLE_L]
    keypoints_mm[hidden] = keypoints_mm[[KNEE_R, ANKLE_R]]
    _, confidence = run_limb_tracing(body, make_ideal_outputs(keypoints_mm, hidden), keypoints_mm, hidden)
    assert confidence[hidden].max() < 0.2


def test_second_head_requires_a_brain_and_two_eyes(body):
    keypoints_mm = sample_keypoints(body, 0)
    outputs = make_ideal_outputs(keypoints_mm)
    skeleton = SkeletonFinder(body).find_skeleton(outputs, [30], *NO_PREVIOUS_POSE)
    results = []
    for keypoint, peak_index in (BRAIN, 1), (EYE_L, 2), (EYE_R, 3):
        add_peak(outputs, keypoint, peak_index, keypoints_mm[keypoint] + 60, mass=0.7)
        results.append(detect_second_head(skeleton, outputs))
    assert results == [False, False, True]
