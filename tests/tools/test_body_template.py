"""Construction of the body model from keypoint series."""

from itertools import islice

import numpy as np

from fetaltrack.proto.keypoints import HIP_L, KNEE_L
from fetaltrack.tools.body_model.template.build import build_body_model
from fetaltrack.tools.io.labels.joint_coord import RecordedMotion
from fetaltrack.tools.simulation.motion import sample_motion


def test_priors_are_recovered_from_series_sampled_from_them(body):
    rng = np.random.default_rng(0)
    motions = []
    for weeks in range(26, 38):
        frames_mm = np.array(list(islice(sample_motion(body, weeks, rng), 0, 400, 20)))
        motions.append(RecordedMotion(str(weeks), str(weeks), weeks, frames_mm))

    learned = build_body_model(motions)

    assert np.abs(learned.angle_mean - body.angle_mean).max() < 0.3
    assert np.abs(learned.bone_mean_mm[KNEE_L, HIP_L] - body.bone_mean_mm[KNEE_L, HIP_L]) < 4
    np.testing.assert_array_equal(learned.f, body.f)
