"""Construction of a PCA shape space from subjects' shapes, and its calibration to gestational age."""

from dataclasses import replace

import numpy as np

from ....proto.keypoints import BRAIN, EYE_L, HIP_L, LIMB_BONES, SHOULDER_L
from ....tracker.body.model import SHAPE_COMPONENT_COUNT, BodyModel
from ...skeletons.rigid_pairs import BILATERAL_PAIRS

# The keypoint pairs whose distances define the body size, including one for the head and one for the trunk length.
_KEYPOINT_PAIRS = np.array([*BILATERAL_PAIRS, (BRAIN, EYE_L), (HIP_L, SHOULDER_L), *LIMB_BONES])
_RELATIVE_LENGTH_SD = 0.06  # of the distance between a keypoint pair, among fetuses of the same age
_OUTLIER_THRESHOLD_SDS = 4.0
_SD_PER_MAD = 1.48  # converts the median absolute deviation of a Gaussian to its SD


def compute_robust_pca(samples: np.ndarray, component_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the first `component_count` principal components of the (samples, features) `samples`.

    Entries far from a low-rank approximation are clipped first. The components have shape (component_count, features),
    and each is scaled to one standard deviation.
    """
    clipped = samples
    max_rank = min(component_count, len(samples) // 4)
    for rank in range(1, max_rank + 1):
        mean = clipped.mean(0)
        left_vectors, singular_values, right_vectors = np.linalg.svd(clipped - mean, full_matrices=False)
        approximation = mean + left_vectors[:, :rank] * singular_values[:rank] @ right_vectors[:rank]
        tolerance = _OUTLIER_THRESHOLD_SDS * _SD_PER_MAD * np.median(np.abs(samples - approximation), axis=0)
        clipped = np.clip(samples, approximation - tolerance, approximation + tolerance)
    mean = clipped.mean(0)
    _, singular_values, right_vectors = np.linalg.svd(clipped - mean, full_matrices=False)
    scaled_vectors = (singular_values[:, None] * right_vectors)[:component_count] / np.sqrt(len(samples) - 1)
    components = np.zeros((component_count, samples.shape[1]))
    components[: len(scaled_vectors)] = scaled_vectors
    return mean, components


def fit_shape_space(body: BodyModel, shapes_m: np.ndarray, reference: BodyModel) -> BodyModel:
    """Return `body` with the shape space of the (subjects, vertices, 3) `shapes_m`, and the growth of `reference`."""
    mean_m, components_m = compute_robust_pca(shapes_m.reshape(len(shapes_m), -1), SHAPE_COMPONENT_COUNT)
    v_template = mean_m.reshape(-1, 3).astype(np.float32)
    shapedirs = np.ascontiguousarray(components_m.T, np.float32).reshape(-1, 3, SHAPE_COMPONENT_COUNT)
    return fit_age_prior(replace(body, v_template=v_template, shapedirs=shapedirs), reference)


def fit_age_prior(body: BodyModel, reference: BodyModel) -> BodyModel:
    """Return `body` with a shape prior whose mean has the bone lengths of `reference` at each gestational age.

    The prior is the posterior of a linear regression of the betas on those lengths, with unit prior covariance.
    """
    identity = np.eye(body.shapedirs.shape[2])
    mean_lengths_m = compute_bone_lengths_m(body, np.zeros(len(identity)))
    length_sds_m = _RELATIVE_LENGTH_SD * mean_lengths_m
    central_differences_m = [
        compute_bone_lengths_m(body, unit_betas) - compute_bone_lengths_m(body, -unit_betas) for unit_betas in identity
    ]
    jacobian = np.transpose(central_differences_m) / 2 / length_sds_m[:, None]
    covariance = np.linalg.inv(jacobian.T @ jacobian + identity)
    target_lengths_m = np.array([compute_bone_lengths_m(reference, betas) for betas in reference.betas_by_week])
    target_z_scores = (target_lengths_m - mean_lengths_m) / length_sds_m
    return replace(body, betas_by_week=target_z_scores @ jacobian @ covariance, beta_covariance=covariance)


def compute_bone_lengths_m(body: BodyModel, betas: np.ndarray) -> np.ndarray:
    """Return the distance within each of `_KEYPOINT_PAIRS`, for the shape `betas` of `body` in the T-pose."""
    keypoints_m = body.keypoint_regressor @ body.compute_shaped_vertices(betas)
    return np.linalg.norm(np.diff(keypoints_m[_KEYPOINT_PAIRS], axis=1)[:, 0], axis=1)
