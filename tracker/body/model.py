"""A body model in SMPL format, with the priors for fitting it. As in SMPL, lengths are in metres unless suffixed."""

from dataclasses import dataclass, fields
from functools import cache
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.npyio import NpzFile
from scipy.spatial.transform import Rotation

from ...proto import FileFormatError, Smpl

FORMAT_VERSION = 1
SHAPE_COMPONENT_COUNT = 10  # the maximum number of betas that smplx accepts
DEFAULT_BODY_PATH = Path(__file__).with_name("fetus.npz")


class Skinning(NamedTuple):
    """The per-vertex deformation of one pose: pose blend shapes, then linear blend skinning."""

    pose_features: np.ndarray
    """(207,) coefficients of the pose blend shapes: the 23 joint rotation matrices minus the identity."""
    pose_offsets: np.ndarray
    """(vertices, 3) displacements by the pose blend shapes, in the rest pose."""
    linear: np.ndarray
    """(vertices, 3, 3) blended joint rotations."""
    translations: np.ndarray
    """(vertices, 3) blended joint translations."""

    def pose_vertices(self, rest_vertices: np.ndarray) -> np.ndarray:
        """Return the (vertices, 3) `rest_vertices` in this pose, in LPS metres."""
        return self.apply_blend_transforms(rest_vertices + self.pose_offsets)

    def apply_blend_transforms(self, rest_vertices: np.ndarray) -> np.ndarray:
        """Pose the (vertices, 3) `rest_vertices` without pose blend shapes, which are assumed not to move keypoints."""
        return np.einsum("vab,vb->va", self.linear, rest_vertices) + self.translations


@dataclass(frozen=True, eq=False)
class BodyModel:
    """The arrays of a body model file. The field names are its keys, and the first seven are those of SMPL."""

    v_template: np.ndarray
    """(vertices, 3) mean mesh in the rest pose."""
    f: np.ndarray
    """(triangles, 3) vertex indices."""
    shapedirs: np.ndarray
    """(vertices, 3, betas) shape blend shapes."""
    posedirs: np.ndarray
    """(vertices, 3, 207) pose blend shapes."""
    J_regressor: np.ndarray
    """(24, vertices) linear map from the rest mesh to the joint positions."""
    weights: np.ndarray
    """(vertices, 24) skinning weights."""
    kintree_table: np.ndarray
    """(2, 24) kinematic tree; the first row holds each joint's parent."""

    keypoint_regressor: np.ndarray
    """(16, vertices) linear map from the posed mesh to the keypoints."""
    free_angles: np.ndarray
    """Indices of the `body_pose` entries that are observable from keypoints. The fit leaves the others at zero."""
    angle_limits: np.ndarray
    """(free angles, 2) lower and upper limits, in radians."""
    angle_mean: np.ndarray
    """(free angles,) mean of the Gaussian pose prior, in radians."""
    angle_covariance: np.ndarray
    """(free angles, free angles) covariance of the pose prior, in square radians."""
    weeks: np.ndarray
    """(ages,) gestational ages of the rows of `betas_by_week`."""
    betas_by_week: np.ndarray
    """(ages, betas) mean shape at each age."""
    beta_covariance: np.ndarray
    """(betas, betas) covariance at a known age. Pooled over all ages, betas have zero mean and unit variance."""
    bone_mean_mm: np.ndarray
    """(16, 16) mean distance between each pair of keypoints at 30 weeks."""
    bone_sd_mm: np.ndarray
    """(16, 16) standard deviation of that distance."""
    activity: np.ndarray
    """(3,) mean, SD and autocorrelation of the log of the pose change per frame, measured in SDs of the pose prior."""

    @classmethod
    def load(cls, path: Path | None = None) -> BodyModel:
        """Read the body model in the .npz file `path`, or the default model if `path` is None."""
        return cls.from_bytes(path.read_bytes(), str(path)) if path else _load_default_model()

    @classmethod
    def from_bytes(cls, npz_bytes: bytes, source: str) -> BodyModel:
        """Decode the .npz archive `npz_bytes`. If it is invalid, raise a `FileFormatError` that names `source`."""
        try:
            with NpzFile(BytesIO(npz_bytes)) as arrays:
                version = arrays["format_version"]
                if version == FORMAT_VERSION:
                    return cls(**{field.name: arrays[field.name] for field in fields(cls)})
        except Exception as error:  # a corrupt archive can raise many exception types
            raise FileFormatError(
                f"{source} is not a body model ({error}); `import-body` converts SMPL files"
            ) from error
        raise FileFormatError(
            f"{source} has body format {version}, but this release reads format {FORMAT_VERSION}; "
            "use the release that wrote the file"
        )

    def save(self, path: Path) -> None:
        """Write the model to `path` as a compressed .npz archive."""
        path.write_bytes(self.to_bytes())

    def to_bytes(self) -> bytes:
        """Encode the model as a compressed .npz archive."""
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        buffer = BytesIO()
        np.savez_compressed(buffer, format_version=FORMAT_VERSION, **arrays)
        return buffer.getvalue()

    @property
    def fingerprint(self) -> str:
        """A hash of the template and the shape blend shapes, which identifies the model that betas refer to."""
        return sha256(self.v_template.tobytes() + self.shapedirs.tobytes()).hexdigest()[:12]

    @property
    def parents(self) -> np.ndarray:
        """The (24,) index of each joint's parent, with -1 for the root."""
        return np.concatenate([[-1], self.kintree_table[0, 1:]]).astype(np.int64)

    def interpolate_betas(self, weeks: float) -> np.ndarray:
        """Return the (betas,) mean shape at gestational age `weeks`."""
        return np.array([np.interp(weeks, self.weeks, column) for column in self.betas_by_week.T])

    def compute_shape_prior(self, weeks: float | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the precision matrix of the betas at age `weeks`, or over all ages if that is None."""
        if weeks is None:
            beta_count = len(self.beta_covariance)
            return np.zeros(beta_count), np.eye(beta_count)
        return self.interpolate_betas(weeks), np.linalg.inv(self.beta_covariance)

    def compute_shaped_vertices(self, betas: np.ndarray) -> np.ndarray:
        """Return the (vertices, 3) mesh with shape `betas` in SMPL's T-pose: +x left, +y superior, +z anterior."""
        return self.v_template + self.shapedirs @ betas

    def vertices(self, smpl: Smpl) -> np.ndarray:
        """Run the SMPL forward pass on the parameters `smpl`, and return the (vertices, 3) mesh in LPS metres."""
        return self.compute_skinning(smpl).pose_vertices(self.compute_shaped_vertices(smpl.betas))

    def compute_skinning(self, smpl: Smpl) -> Skinning:
        """Return the per-vertex deformation for the pose, translation and shape in `smpl`."""
        rest_joints = self.J_regressor @ self.compute_shaped_vertices(smpl.betas)
        rotations = Rotation.from_rotvec(np.r_[smpl.global_orient, smpl.body_pose].reshape(-1, 3)).as_matrix()
        pose_features = (rotations[1:] - np.eye(3)).ravel()
        pose_offsets = self.posedirs.reshape(-1, len(pose_features)) @ pose_features.astype(self.posedirs.dtype)

        # Forward kinematics. The loop converts `rotations` from parent-relative to global.
        posed_joints = rest_joints.copy()
        for joint, parent in enumerate(self.parents[1:], 1):
            posed_joints[joint] = posed_joints[parent] + rotations[parent] @ (rest_joints[joint] - rest_joints[parent])
            rotations[joint] = rotations[parent] @ rotations[joint]
        translations = posed_joints - np.einsum("jab,jb->ja", rotations, rest_joints) + smpl.transl
        return Skinning(
            pose_features,
            pose_offsets.reshape(-1, 3),
            np.tensordot(self.weights, rotations, 1),
            self.weights @ translations,
        )


@cache
def _load_default_model() -> BodyModel:
    return BodyModel.load(DEFAULT_BODY_PATH)
