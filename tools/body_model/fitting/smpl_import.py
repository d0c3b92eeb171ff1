"""Conversion of a user's SMPL, SMIL or fetal-SMPL file to a `BodyModel`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ....proto import KEYPOINTS, FileFormatError
from ....proto.keypoints import BLADDER, BRAIN, CONTRALATERAL_INDICES, EYE_L, EYE_R
from ....tracker.body.model import SHAPE_COMPONENT_COUNT, BodyModel
from ..template.anatomy import JOINTS, PARENTS
from .array_files import read_model_arrays
from .shape_space import compute_bone_lengths_m, fit_age_prior

_RELATIVE_SIZE_SD = 0.2  # the SD of the shape component that scales the body uniformly
_POSE_FEATURE_COUNT = 9 * (len(JOINTS) - 1)  # one rotation matrix for each joint but the root
_SMPL_KEYS = "v_template", "f", "shapedirs", "posedirs", "J_regressor", "weights", "kintree_table"
_FETAL_SMPL_KEYS = "mean_shape", "shape_blend_shape", "pose_blend_shape", "J_regressor_kpt"
_NON_JOINT_KEYPOINTS = {"head": [BRAIN, EYE_L, EYE_R], "pelvis": [BLADDER]}  # by the joint that they move with


def import_body(path: Path, fetal_path: Path | None = None) -> BodyModel:
    """Convert the SMPL or SMIL file `path` to a fetal-sized body model with the default model's pose prior.

    `fetal_path` is a fetal-SMPL file. Its shapes replace those of `path`, the SMIL model that it was trained from.
    """
    default_body = BodyModel.load()
    arrays = read_model_arrays(path, _SMPL_KEYS)
    vertex_count = len(arrays["v_template"])
    if fetal_path:
        arrays |= _read_fetal_smpl(fetal_path, arrays)
    _check_array_shapes(arrays, vertex_count)
    if tuple(arrays["kintree_table"][0, 1:]) != PARENTS[1:]:
        raise FileFormatError(f"the kintree_table of {path} is not SMPL's skeleton; pass an SMPL or SMIL model")

    keypoint_regressor = _build_keypoint_regressor(arrays, default_body)
    if fetal_path:  # fetal-SMPL lists right before left, and its last keypoint is the neck instead of the brain
        keypoint_regressor[:BRAIN] = arrays.pop("J_regressor_kpt")[CONTRALATERAL_INDICES[:BRAIN]]
    arrays["f"] = arrays["f"].astype(np.int32)
    arrays["kintree_table"] = default_body.kintree_table
    body = replace(default_body, **arrays, keypoint_regressor=keypoint_regressor)
    return fit_age_prior(_scale_to_fetal_size(body, default_body), default_body)


def _read_fetal_smpl(path: Path, smil_arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the arrays of the fetal-SMPL file `path` with SMPL's keys and layout.

    Its shape components have unit length and no stored variance. They take the SDs of the components in `smil_arrays`,
    scaled by the ratio of the body sizes.
    """
    stored = read_model_arrays(path, _FETAL_SMPL_KEYS)
    component_count = min(stored["shape_blend_shape"].shape[2], smil_arrays["shapedirs"].shape[2])
    components = stored["shape_blend_shape"][..., :component_count]
    norms = np.linalg.norm(components, axis=(0, 1))
    smil_norms = np.linalg.norm(smil_arrays["shapedirs"][..., :component_count], axis=(0, 1))
    size_ratio = np.sqrt(stored["mean_shape"].var(0).sum() / smil_arrays["v_template"].var(0).sum())
    return {
        "v_template": stored["mean_shape"],
        "shapedirs": components * size_ratio * smil_norms / np.maximum(norms, 1e-12),
        "posedirs": stored["pose_blend_shape"].T.reshape(-1, 3, _POSE_FEATURE_COUNT),
        "J_regressor_kpt": stored["J_regressor_kpt"],
    }


def _check_array_shapes(arrays: dict[str, np.ndarray], vertex_count: int) -> None:
    """Raise `FileFormatError` unless `arrays` describe a mesh of `vertex_count` vertices with SMPL's joint count."""
    expected_shapes = {
        "v_template": (vertex_count, 3),
        "weights": (vertex_count, len(JOINTS)),
        "J_regressor": (len(JOINTS), vertex_count),
        "posedirs": (vertex_count, 3, _POSE_FEATURE_COUNT),
        "J_regressor_kpt": (len(KEYPOINTS), vertex_count),
    }
    for key, expected_shape in expected_shapes.items():
        if key in arrays and arrays[key].shape != expected_shape:
            raise FileFormatError(
                f"{key} has shape {arrays[key].shape}, but {expected_shape} is expected; pass a model with SMPL's"
                f" {len(JOINTS)} joints"
            )


def _build_keypoint_regressor(arrays: dict[str, np.ndarray], default_body: BodyModel) -> np.ndarray:
    """Return the (16, vertices) keypoint regressor for the imported `arrays`.

    Limb keypoints are SMPL joints. Each other keypoint has the same relative position in the bounding box of its body
    part as in `default_body`.
    """
    regressor = np.array([arrays["J_regressor"][JOINTS.index(name) if name in JOINTS else 0] for name in KEYPOINTS])
    for joint_name, keypoints in _NON_JOINT_KEYPOINTS.items():
        joint = JOINTS.index(joint_name)
        default_part = default_body.v_template[default_body.weights.argmax(1) == joint]
        default_keypoints = default_body.keypoint_regressor[keypoints] @ default_body.v_template
        relative_positions = (default_keypoints - default_part.min(0)) / np.ptp(default_part, axis=0)

        is_in_part = arrays["weights"].argmax(1) == joint
        part = arrays["v_template"][is_in_part]
        targets = part.min(0) + relative_positions * np.ptp(part, axis=0)
        # Solve for the minimum-norm weights that give the targets. The column of ones makes them sum to 1.
        weights = np.c_[targets, np.ones(len(targets))] @ np.linalg.pinv(np.c_[part, np.ones(len(part))])
        regressor[keypoints] = 0
        regressor[np.ix_(keypoints, is_in_part)] = weights
    return regressor


def _scale_to_fetal_size(body: BodyModel, default_body: BodyModel) -> BodyModel:
    """Return `body` scaled to the size of `default_body`, with uniform scale inserted as its first shape component.

    The size variance of an adult or infant model is too small to span 20 to 38 weeks of gestation.
    """
    target_length_m = compute_bone_lengths_m(default_body, np.zeros(SHAPE_COMPONENT_COUNT)).sum()
    scale = target_length_m / compute_bone_lengths_m(body, np.zeros(body.shapedirs.shape[2])).sum()
    centred_template = body.v_template - body.J_regressor[0] @ body.v_template
    zero_padding = np.zeros((*centred_template.shape, SHAPE_COMPONENT_COUNT))
    components = np.dstack([_RELATIVE_SIZE_SD * centred_template, body.shapedirs, zero_padding])
    return replace(
        body,
        v_template=(scale * centred_template).astype(np.float32),
        shapedirs=(scale * components[..., :SHAPE_COMPONENT_COUNT]).astype(np.float32),
        posedirs=(scale * body.posedirs).astype(np.float32),
    )
