"""Tests of `import-body`. Licensed models cannot be shipped, so the inputs are the default body in their formats."""

import os
import pickle
import sys
from types import ModuleType

import numpy as np
import pytest
from scipy.sparse import csc_matrix

from fetaltrack.proto import FileFormatError
from fetaltrack.proto.keypoints import CONTRALATERAL_INDICES
from fetaltrack.tools.body_model.fitting.shape_space import compute_bone_lengths_m
from fetaltrack.tools.body_model.fitting.smpl_import import import_body
from fetaltrack.tools.evaluation.scores import PoseScore
from fetaltrack.tracker import Tracker
from fetaltrack.tracker.body.model import BodyModel


class Ch:
    """A stub that pickles like a chumpy array."""

    __module__ = "chumpy.ch"

    def __init__(self, x):
        self.x = x
        self._dirty_vars = set()


@pytest.fixture
def adult_model(body, monkeypatch):
    """The contents of an SMPL pickle file: the default body at four times its size, without its size component."""
    for name in "chumpy", "chumpy.ch":
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    sys.modules["chumpy.ch"].Ch = Ch
    return {
        "f": body.f,
        "posedirs": body.posedirs,
        "weights": body.weights,
        "v_template": 4 * body.v_template,
        "shapedirs": Ch(body.shapedirs[..., 1:]),
        "J_regressor": csc_matrix(body.J_regressor),
        "kintree_table": body.kintree_table.astype(np.uint32),
        "bs_style": "lbs",
    }


@pytest.fixture
def smil_path(adult_model, tmp_path):
    path = tmp_path / "smil.pkl"
    path.write_bytes(pickle.dumps(adult_model, 2))
    return path


def write_fetal_smpl(path, body, shape_components):
    """Save `body` with `shape_components` in fetal-SMPL's format: right keypoints first, and the neck last."""
    arrays = {
        "mean_shape": body.v_template,
        "shape_blend_shape": shape_components,
        "pose_blend_shape": body.posedirs.reshape(-1, 207).T,
        "J_regressor_kpt": np.r_[body.keypoint_regressor[CONTRALATERAL_INDICES[:15]], body.J_regressor[12:13]],
    }
    np.save(path, arrays)
    return path


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_adult_model_is_scaled_to_fetal_bone_lengths_at_each_age(adult_model, body, tmp_path, protocol):
    (tmp_path / "smpl.pkl").write_bytes(pickle.dumps(adult_model, protocol))
    imported = import_body(tmp_path / "smpl.pkl")
    for weeks in 24, 36:
        np.testing.assert_allclose(
            compute_bone_lengths_m(imported, imported.interpolate_betas(weeks)),
            compute_bone_lengths_m(body, body.interpolate_betas(weeks)),
            rtol=0.08,
        )


def test_fetal_smpl_keypoints_are_reordered_and_the_model_tracks(
    smil_path, body, sample, loaded_tracker, run_in_process, tmp_path
):
    fetal_path = write_fetal_smpl(tmp_path / "fetal.npy", body, body.shapedirs)
    run_in_process("import-body", smil_path, "--fetal", fetal_path, "--out", tmp_path / "body.npz")
    imported = BodyModel.load(tmp_path / "body.npz")
    np.testing.assert_allclose(imported.keypoint_regressor[:15], body.keypoint_regressor[:15])
    volume, truth_mm = sample
    pose = Tracker(loaded_tracker.networks, loaded_tracker.manifest, imported).step(volume)
    assert PoseScore.from_pose(pose, truth_mm).head_found
    assert pose.trunk.valid


def test_fetal_smpl_unit_components_take_the_smil_standard_deviations(smil_path, body, tmp_path):
    components = body.shapedirs[..., 1:]
    fetal_path = write_fetal_smpl(tmp_path / "fetal.npy", body, components / np.linalg.norm(components, axis=(0, 1)))
    fetal_norms = np.linalg.norm(import_body(smil_path, fetal_path).shapedirs, axis=(0, 1))
    smil_norms = np.linalg.norm(import_body(smil_path).shapedirs, axis=(0, 1))
    np.testing.assert_allclose(fetal_norms, smil_norms, rtol=0.03)


def test_code_in_a_model_file_is_not_executed(tmp_path):
    marker_directory = tmp_path / "executed"

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(marker_directory),)

    (tmp_path / "model.pkl").write_bytes(pickle.dumps({"v_template": DirectoryCreator()}))
    np.save(tmp_path / "model.npy", {"v_template": DirectoryCreator()})
    np.savez(tmp_path / "model.npz", v_template=DirectoryCreator())
    for file_name in "model.pkl", "model.npy", "model.npz":
        with pytest.raises(FileFormatError, match="cannot be read"):
            import_body(tmp_path / file_name)
    assert not marker_directory.exists()


def test_model_with_another_joint_count_is_refused(adult_model, tmp_path):
    (tmp_path / "smpl.pkl").write_bytes(pickle.dumps(adult_model | {"weights": adult_model["weights"][:, :22]}))
    with pytest.raises(FileFormatError, match="weights has shape"):
        import_body(tmp_path / "smpl.pkl")
