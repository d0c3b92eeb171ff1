"""The display planes on which a pose can be compared with the anatomy, and the bones that are drawn on them."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...proto import Pose
from ...proto.keypoints import ARMS, BLADDER, BRAIN, EYE_L, EYE_R, HIP_L, HIP_R, LEGS, SHOULDER_L, SHOULDER_R
from ...proto.pose import get_keypoint_array
from ...proto.transforms import build_orthonormal_basis, make_affine, transform_points
from ..colours import LEFT, MIDLINE, RIGHT

_POLYLINES = (
    (ARMS[0], LEFT),
    (ARMS[1], RIGHT),
    (LEGS[0], LEFT),
    (LEGS[1], RIGHT),
    ((HIP_L, SHOULDER_L), LEFT),
    ((HIP_R, SHOULDER_R), RIGHT),
    ((BRAIN, EYE_L), LEFT),
    ((BRAIN, EYE_R), RIGHT),
    ((SHOULDER_L, SHOULDER_R), MIDLINE),
    ((HIP_L, BLADDER, HIP_R), MIDLINE),
)
BONES = [(list(endpoints), colour) for keypoints, colour in _POLYLINES for endpoints in pairwise(keypoints)]
"""The two keypoint indices and the colour of each line of the drawn skeleton."""
PLANE_KEYPOINTS = {
    "Eyes": (EYE_R, BRAIN, EYE_L),
    "Pelvis": (HIP_R, BLADDER, HIP_L),
    "Left arm": ARMS[0],
    "Right arm": ARMS[1],
    "Left leg": LEGS[0],
    "Right leg": LEGS[1],
}
"""The three keypoints that define each plane, by title. They are displayed at the left, the top and the right."""
# In radiological convention: the screen's right and up directions in the body part's LPS axes, and the edge labels.
_ORTHOGONAL_VIEWS = {
    "Axial": ((1, 0, 0), (0, -1, 0), "RL"),
    "Coronal": ((1, 0, 0), (0, 0, 1), "RL"),
    "Sagittal": ((0, 1, 0), (0, 0, 1), "AP"),
}


class Plane(NamedTuple):
    """A display plane."""

    title: str
    lps_from_plane: np.ndarray
    """Shape (4, 4). The plane's origin is the image centre, +x points right on the screen, and +y points up."""
    edge_labels: str = ""
    """The orientation letters for the left and the right edge of the image, or an empty string."""


def compute_orthogonal_planes(lps_from_part: np.ndarray) -> list[Plane]:
    """Return the axial, coronal and sagittal planes of the body part with the (4, 4) pose `lps_from_part`."""
    return [
        Plane(title, lps_from_part @ _build_plane_transform(np.array(right), np.array(up), np.zeros(3)), edge_labels)
        for title, (right, up, edge_labels) in _ORTHOGONAL_VIEWS.items()
    ]


def compute_keypoint_planes(pose: Pose) -> list[Plane]:
    """Return the plane through each keypoint triple of `PLANE_KEYPOINTS` in `pose`."""
    keypoints_mm = get_keypoint_array(pose)
    planes = []
    for title, keypoints in PLANE_KEYPOINTS.items():
        first_mm, middle_mm, last_mm = keypoints_mm[list(keypoints)]
        up, _, right = build_orthonormal_basis(last_mm - first_mm, middle_mm - first_mm).T
        centre_mm = (first_mm + 2 * middle_mm + last_mm) / 4
        edge_labels = "RL" if keypoints[1] in (BRAIN, BLADDER) else ""
        planes.append(Plane(title, _build_plane_transform(right, up, centre_mm), edge_labels))
    return planes


def compute_sagittal_view(pose: Pose) -> np.ndarray:
    """Return the (4, 4) `lps_from_plane` of the trunk's mid-sagittal plane, centred on the keypoints of `pose`."""
    assert pose.trunk.lps_from_part is not None
    lps_from_plane = pose.trunk.lps_from_part[:, [1, 2, 0, 3]]  # x is posterior, y is superior, and z is left
    points_mm = transform_points(np.linalg.inv(lps_from_plane), get_keypoint_array(pose))
    in_plane_centre_mm = (points_mm.min(0) + points_mm.max(0)) / 2 * [1, 1, 0]
    return lps_from_plane @ make_affine(np.eye(3), in_plane_centre_mm)


def _build_plane_transform(right: np.ndarray, up: np.ndarray, centre_mm: np.ndarray) -> np.ndarray:
    """Return the right-handed (4, 4) transform with the x axis `right`, the y axis `up` and the origin `centre_mm`."""
    return make_affine(np.c_[right, up, np.cross(right, up)], centre_mm)
