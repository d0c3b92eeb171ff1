"""Assembly of the SMPL-format body model from the template anatomy and the proportions of real fetuses.

Every position is linear in the scale parameters. A "basis" in this module is therefore an array of shape
(points, 3, scale parameters) in millimetres, whose product with a parameter vector gives the (points, 3) positions.
All parameters equal 1 at 30 weeks, so the sum over the last axis gives the template's positions.
"""

import numpy as np

from ....proto.keypoints import ARMS, BLADDER, EYES, HIPS, LEGS, SHOULDERS
from ....tracker.body.growth import compute_growth_scales
from ....tracker.body.model import SHAPE_COMPONENT_COUNT, BodyModel
from ...io.labels.joint_coord import RecordedMotion
from ...skeletons.rigid_pairs import compute_pair_lengths_mm
from .anatomy import (
    FREE_ANGLES,
    JOINTS,
    PARENTS,
    SCALE_PARAMETERS,
    compute_rest_keypoints,
    get_body_pose_index,
    get_bone,
)
from .priors import compute_bone_statistics, learn_pose_prior
from .surface import build_surface_mesh, compute_skinning_weights

_AGES_WEEKS = np.arange(16.0, 45.0)  # The model stores mean shape coefficients for each of these ages.
_IS_PCA_AGE = (_AGES_WEEKS >= 20) & (_AGES_WEEKS <= 38)  # The shape space is computed from these ages.

# Independent relative variation that is added to each scale parameter, according to whether keypoints measure it.
_MEASURED_PARAMETER_SD = 0.015
_UNMEASURED_PARAMETER_SD = 0.04

# The Gaussian patch of the lower abdominal surface that moves with the bladder, and its peak fraction of that motion.
_BLADDER_PATCH_CENTRE_MM = np.array([0, 6, 29])
_BLADDER_PATCH_SD_MM = 9.0
_BLADDER_PATCH_PEAK_FRACTION = 0.6

_REGRESSOR_VERTEX_COUNT = 300  # The number of nearby vertices from which a joint or keypoint is regressed.
_REGRESSOR_SUM_WEIGHT_MM = 100.0  # The weight of the sum-to-one constraint, relative to the position constraints.

# The keypoint pairs whose median length measures each scale parameter.
_PAIRS_BY_SCALE_PARAMETER: dict[str, list] = {
    "head_width": [EYES],
    "shoulders": [SHOULDERS],
    "hips": [HIPS],
    "trunk": list(zip(HIPS, SHOULDERS, strict=True)),
    "thigh": [leg[:2] for leg in LEGS],
    "shank": [leg[1:] for leg in LEGS],
    "upper_arm": [arm[:2] for arm in ARMS],
    "forearm": [arm[1:] for arm in ARMS],
}


def build_body_model(motions: list[RecordedMotion]) -> BodyModel:
    """Build the body model, with its shape variation, bone lengths and pose prior learned from `motions`."""
    mesh = build_surface_mesh()
    skinning_weights = compute_skinning_weights(mesh)
    vertex_count = len(skinning_weights)

    joint_basis = _compute_joint_basis()
    vertex_basis = np.sum(
        [
            skinning_weights[:, [joint_index], None] * _attach_to_joint(mesh.vertices, joint_index, joint_basis)
            for joint_index in range(len(JOINTS))
        ],
        axis=0,
    )
    rest_keypoints_mm, keypoint_joint_indices = compute_rest_keypoints()
    keypoint_basis = np.concatenate(
        [
            _attach_to_joint(keypoint_mm[None], joint_index, joint_basis)
            for keypoint_mm, joint_index in zip(rest_keypoints_mm, keypoint_joint_indices, strict=True)
        ]
    )
    _add_bladder_variation(vertex_basis, keypoint_basis)

    # Joints are regressed in the rest pose only, so all vertices are treated as attached to one joint.
    rigid_weights = np.ones((vertex_count, 1))
    joint_regressor = [_fit_vertex_regressor(joint, vertex_basis, rigid_weights, 0) for joint in joint_basis]
    keypoint_regressor = [
        _fit_vertex_regressor(keypoint, vertex_basis, skinning_weights, joint_index)
        for keypoint, joint_index in zip(keypoint_basis, keypoint_joint_indices, strict=True)
    ]

    scales_by_week = np.array([_compute_mean_scales(weeks) for weeks in _AGES_WEEKS])
    mean_scales = scales_by_week[_IS_PCA_AGE].mean(0)
    within_age_covariance = _estimate_within_age_covariance(motions)
    scales_from_betas = _compute_principal_axes(np.cov(scales_by_week[_IS_PCA_AGE].T) + within_age_covariance)
    betas_from_scales = np.linalg.pinv(scales_from_betas)

    bone_mean_mm, bone_sd_mm = compute_bone_statistics(motions)
    model = BodyModel(
        v_template=(vertex_basis @ mean_scales / 1000).astype(np.float32),
        f=np.array(mesh.faces, np.int32),
        shapedirs=(vertex_basis @ scales_from_betas / 1000).astype(np.float32),
        posedirs=np.zeros((vertex_count, 3, 9 * (len(JOINTS) - 1)), np.float32),
        J_regressor=np.array(joint_regressor),
        weights=skinning_weights,
        kintree_table=np.array([PARENTS, range(len(JOINTS))]),
        keypoint_regressor=np.array(keypoint_regressor),
        free_angles=np.array([get_body_pose_index(angle.joint, angle.axis) for angle in FREE_ANGLES]),
        angle_limits=np.array([angle.limits_rad for angle in FREE_ANGLES]),
        angle_mean=np.array([angle.initial_mean_rad for angle in FREE_ANGLES]),
        angle_covariance=np.diag(np.square([angle.initial_sd_rad for angle in FREE_ANGLES])),
        weeks=_AGES_WEEKS,
        betas_by_week=(scales_by_week - mean_scales) @ betas_from_scales.T,
        beta_covariance=betas_from_scales @ within_age_covariance @ betas_from_scales.T,
        bone_mean_mm=bone_mean_mm,
        bone_sd_mm=bone_sd_mm,
        activity=np.zeros(3),
    )
    return learn_pose_prior(model, motions)


def _attach_to_joint(points_mm: np.ndarray, joint_index: int, joint_basis: np.ndarray) -> np.ndarray:
    """Return the basis of `points_mm`, (points, 3), when they scale with the bone at `joint_index`."""
    bone = get_bone(JOINTS[joint_index])
    parameter_indices = [SCALE_PARAMETERS.index(parameter) for parameter in bone.scale_parameters]
    parameter_by_axis = np.eye(len(SCALE_PARAMETERS))[parameter_indices]
    return joint_basis[joint_index] + (points_mm - bone.joint_mm)[..., None] * parameter_by_axis


def _compute_joint_basis() -> np.ndarray:
    """Return the basis of the 24 joints. Each joint is attached to its parent, and the origin stays fixed."""
    joint_basis = np.zeros((len(JOINTS), 3, len(SCALE_PARAMETERS)))
    joint_basis[0] = -_attach_to_joint(np.zeros((1, 3)), 0, joint_basis)[0]
    for joint_index, parent_index in enumerate(PARENTS[1:], 1):
        joint_mm = np.array([get_bone(JOINTS[joint_index]).joint_mm])
        joint_basis[joint_index] = _attach_to_joint(joint_mm, parent_index, joint_basis)[0]
    return joint_basis


def _add_bladder_variation(vertex_basis: np.ndarray, keypoint_basis: np.ndarray) -> None:
    """Make the bladder's offset from the hips depend on the "bladder" parameter, modifying both bases in place.

    That offset varies by a third between fetuses. Keypoints are regressed from surface vertices, so a patch of the
    abdominal surface has to move with the bladder.
    """
    bladder_mm = keypoint_basis[BLADDER].sum(1)
    bladder_parameter = SCALE_PARAMETERS.index("bladder")
    squared_distances = np.square((vertex_basis.sum(2) - _BLADDER_PATCH_CENTRE_MM) / _BLADDER_PATCH_SD_MM).sum(1)
    vertex_fractions = _BLADDER_PATCH_PEAK_FRACTION * np.exp(-squared_distances / 2)
    for axis, replaced_parameter in (1, SCALE_PARAMETERS.index("trunk")), (2, SCALE_PARAMETERS.index("girth")):
        for basis, fractions in (vertex_basis, vertex_fractions), (keypoint_basis[BLADDER], 1):
            offsets_mm = fractions * bladder_mm[axis]
            basis[..., axis, bladder_parameter] += offsets_mm
            basis[..., axis, replaced_parameter] -= offsets_mm


def _compute_mean_scales(weeks: float) -> np.ndarray:
    """Return the scale parameters of the average fetus at the gestational age `weeks`, from the growth curves."""
    growth = compute_growth_scales(weeks)
    non_limb_scales = dict.fromkeys(("head", "head_width", "trunk"), growth.head)
    non_limb_scales |= dict.fromkeys(("girth", "shoulders", "hips", "bladder"), growth.girth)
    return np.array([non_limb_scales.get(parameter, growth.limb) for parameter in SCALE_PARAMETERS])


def _estimate_within_age_covariance(motions: list[RecordedMotion]) -> np.ndarray:
    """Return the covariance of the scale parameters between fetuses of the same age, estimated from `motions`.

    Keypoints measure neither "head" nor "girth". "head" copies "head_width", and "girth" is the mean of the
    parameters that keypoint pairs measure.
    """
    get_column = SCALE_PARAMETERS.index
    ratios = np.empty((len(motions), len(SCALE_PARAMETERS)))
    for row, motion in enumerate(motions):
        keypoints_mm = motion.keypoints_mm
        mean_scales = _compute_mean_scales(motion.weeks)
        for parameter, pairs in _PAIRS_BY_SCALE_PARAMETER.items():
            lengths_mm = [compute_pair_lengths_mm(keypoints_mm, pair) for pair in pairs]
            ratios[row, get_column(parameter)] = np.nanmedian(lengths_mm) / mean_scales[get_column(parameter)]
        bladder_offsets_mm = np.linalg.norm(keypoints_mm[:, BLADDER] - keypoints_mm[:, HIPS].mean(1), axis=1)
        ratios[row, get_column("bladder")] = np.nanmedian(bladder_offsets_mm) / mean_scales[get_column("bladder")]

    is_measured = np.isin(SCALE_PARAMETERS, [*_PAIRS_BY_SCALE_PARAMETER, "bladder"])
    ratios[:, is_measured] /= ratios[:, is_measured].mean(0)
    ratios[:, get_column("head")] = ratios[:, get_column("head_width")]
    ratios[:, get_column("girth")] = ratios[:, np.isin(SCALE_PARAMETERS, list(_PAIRS_BY_SCALE_PARAMETER))].mean(1)
    independent_sds = np.where(is_measured, _MEASURED_PARAMETER_SD, _UNMEASURED_PARAMETER_SD)
    return np.cov(ratios.T) + np.diag(independent_sds**2)


def _compute_principal_axes(covariance: np.ndarray) -> np.ndarray:
    """Return the leading eigenvectors of `covariance` as columns, each one SD long and with a non-negative sum."""
    variances, directions = np.linalg.eigh(covariance)
    signs = np.where(directions.sum(0) < 0, -1, 1)
    ascending_axes = directions * np.sqrt(variances) * signs
    return ascending_axes[:, ::-1][:, :SHAPE_COMPONENT_COUNT]


def _fit_vertex_regressor(
    target_basis: np.ndarray, vertex_basis: np.ndarray, skinning_weights: np.ndarray, joint_index: int
) -> np.ndarray:
    """Return (vertices,) weights whose weighted sum of vertices is the point `target_basis`, (3, scale parameters).

    The least-squares constraints make this hold for every shape, and make the point move rigidly with the joint at
    `joint_index` in every pose. `skinning_weights` has shape (vertices, joints).
    """
    distances_mm = np.linalg.norm(vertex_basis.sum(2) - target_basis.sum(1), axis=1)
    attachment = skinning_weights[:, joint_index] ** 8 + 1e-9  # Prefer vertices that move with this joint alone.
    nearby = np.argsort(distances_mm / attachment)[:_REGRESSOR_VERTEX_COUNT]

    # For each joint, the weighted offsets from the target must sum to zero. The weights must sum to one for the
    # target's joint, and to zero for all other joints.
    offsets = (vertex_basis[nearby] - target_basis).reshape(len(nearby), -1)
    features = np.c_[offsets, np.full(len(nearby), _REGRESSOR_SUM_WEIGHT_MM)]
    constraints = (skinning_weights[nearby, :, None] * features[:, None]).reshape(len(nearby), -1)
    expected_sums = np.zeros((skinning_weights.shape[1], features.shape[1]))
    expected_sums[joint_index, -1] = _REGRESSOR_SUM_WEIGHT_MM

    regressor = np.zeros(len(vertex_basis))
    regressor[nearby] = np.linalg.lstsq(constraints.T, expected_sums.ravel(), rcond=1e-5)[0]
    return regressor / regressor.sum()
