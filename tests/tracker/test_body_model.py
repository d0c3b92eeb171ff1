"""The SMPL body model: its forward pass, its anatomy, the rig's Jacobian and the file format."""

from dataclasses import replace

import numpy as np
import pytest
import smplx
import torch
import trimesh
from smplx.utils import Struct

from fetaltrack.proto import FileFormatError, Smpl
from fetaltrack.proto.keypoints import BRAIN, HIP_L, KNEE_L
from fetaltrack.tracker.body.growth import compute_head_circumference_mm
from fetaltrack.tracker.body.model import BodyModel
from fetaltrack.tracker.body.rig import build_rig, compute_keypoints_and_jacobian


def compute_rest_vertices_mm(body, weeks):
    return 1000 * body.vertices(Smpl(np.zeros(3), np.zeros(69), np.zeros(3), body.interpolate_betas(weeks)))


def test_forward_pass_matches_smplx(body):
    rng = np.random.default_rng(0)
    for model in body, replace(body, posedirs=rng.normal(0, 1e-4, body.posedirs.shape)):
        smpl = Smpl(rng.normal(size=3), rng.normal(0, 0.6, 69), rng.normal(0, 0.2, 3), rng.normal(size=10))
        reference = smplx.SMPL("", data_struct=Struct(**vars(model)))
        expected = reference(**{name: torch.tensor(value[None]).float() for name, value in vars(smpl).items()})
        errors_mm = 1000 * np.abs(expected.vertices[0].detach().numpy() - model.vertices(smpl))
        assert errors_mm.max() < 0.01


def test_mesh_is_one_closed_surface_skinned_to_24_joints(body):
    mesh = trimesh.Trimesh(body.v_template, body.f, process=False)
    assert mesh.is_volume and mesh.euler_number == 2
    assert body.weights.shape[1] == 24 and body.weights.min() >= 0
    np.testing.assert_allclose(body.weights.sum(1), 1)


@pytest.mark.parametrize("weeks", [20, 30, 38])
def test_head_circumference_matches_growth_curve(body, weeks):
    vertices_mm = compute_rest_vertices_mm(body, weeks)
    brain_mm = (body.keypoint_regressor @ vertices_mm)[BRAIN]
    is_in_brain_plane = np.abs(vertices_mm[:, 1] - brain_mm[1]) < 2
    diameters_mm = np.ptp(vertices_mm[is_in_brain_plane][:, [0, 2]], axis=0)
    assert np.pi * diameters_mm.mean() == pytest.approx(compute_head_circumference_mm(weeks), rel=0.05)


def test_thigh_length_matches_real_keypoint_series(body):
    keypoints_mm = body.keypoint_regressor @ compute_rest_vertices_mm(body, 30)
    assert np.linalg.norm(keypoints_mm[HIP_L] - keypoints_mm[KNEE_L]) == pytest.approx(72, abs=2)


def test_jacobian_matches_finite_differences(body):
    rig, base_rotation = build_rig(body), np.eye(3)[[1, 2, 0]]
    state = np.random.default_rng(1).normal(0, 0.7, 6 + len(body.free_angles) + 10)
    step = 1e-5

    def compute_keypoints(state):
        return compute_keypoints_and_jacobian(rig, base_rotation, state)[0]

    perturbations = step * np.eye(len(state))
    differences = [compute_keypoints(state + delta) - compute_keypoints(state - delta) for delta in perturbations]
    _, jacobian = compute_keypoints_and_jacobian(rig, base_rotation, state)
    np.testing.assert_allclose(jacobian, np.stack(differences, axis=2) / (2 * step), atol=1e-4)


def test_newer_format_version_is_rejected(tmp_path):
    np.savez(tmp_path / "body.npz", format_version=2)
    with pytest.raises(FileFormatError, match="body format 2"):
        BodyModel.load(tmp_path / "body.npz")
